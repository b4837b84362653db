//! ResNet-18, with torchvision's names and initial weights.

use epochflow::nn::{Activation, AdaptiveAvgPool2d, Conv2d, MaxPool2d};
use epochflow::prelude::*;

/// A convolution and its BatchNorm.
struct Unit(Conv2d, BatchNorm);

impl Unit {
    fn new(
        [convolution, norm]: [Vars; 2],
        inputs: i64,
        outputs: i64,
        kernel: i64,
        stride: i64,
    ) -> Result<Self> {
        let init = Init::Normal((2.0 / (outputs * kernel * kernel) as f64).sqrt());
        let settings =
            Conv2d::builder(inputs, outputs, kernel).stride(stride).padding(kernel / 2).without_bias();
        Ok(Self(settings.init(init).build(convolution)?, BatchNorm::new(norm, outputs)?))
    }

    fn with_relu(self) -> Self {
        Self(self.0, self.1.activation(Activation::Relu))
    }

    fn forward(&self, x: &Tensor, batch: &MicroBatch) -> Result<Tensor> {
        self.1.forward(&self.0.forward(x)?, batch)
    }
}

struct Block {
    units: [Unit; 2],
    downsample: Option<Unit>,
}

impl Block {
    fn new(vars: &Vars, inputs: i64, outputs: i64) -> Result<Self> {
        let stride = outputs / inputs;
        let shortcut = [0, 1].map(|at| vars / "downsample" / at);
        Ok(Self {
            units: [
                Unit::new([vars / "conv1", vars / "bn1"], inputs, outputs, 3, stride)?.with_relu(),
                Unit::new([vars / "conv2", vars / "bn2"], outputs, outputs, 3, 1)?,
            ],
            downsample: (stride > 1).then(|| Unit::new(shortcut, inputs, outputs, 1, stride)).transpose()?,
        })
    }

    fn forward(&self, x: Tensor, batch: &MicroBatch) -> Result<Tensor> {
        let residual = self.units[1].forward(&self.units[0].forward(&x, batch)?, batch)?;
        let shortcut = if let Some(unit) = &self.downsample { unit.forward(&x, batch)? } else { x };
        Ok((residual + shortcut).relu_())
    }
}

pub struct ResNet18 {
    stem: Unit,
    blocks: Vec<Block>,
    head: Dense,
}

impl ResNet18 {
    pub fn new(vars: &Vars, classes: i64) -> Result<Self> {
        let width = |block: i64| 64 << (block / 2);
        let block = |at: i64| {
            Block::new(&(vars / format!("layer{}", at / 2 + 1) / (at % 2)), width((at - 1).max(0)), width(at))
        };
        Ok(Self {
            stem: Unit::new([vars / "conv1", vars / "bn1"], 3, 64, 7, 2)?.with_relu(),
            blocks: (0..8).map(block).collect::<Result<_>>()?,
            head: Dense::new(vars / "fc", 512, classes)?,
        })
    }

    pub fn forward(&self, images: &Tensor, batch: &MicroBatch) -> Result<Tensor> {
        let x = MaxPool2d::new(3, 2, 1).forward(&self.stem.forward(images, batch)?)?;
        let x = self.blocks.iter().try_fold(x, |x, block| block.forward(x, batch))?;
        self.head.forward(&AdaptiveAvgPool2d::new(1).forward(&x)?.flatten(1, 3))
    }
}
