//! The logit is a linear model's plus a multi-layer perceptron's, over the same features.

use epochflow::features::{DeepInput, Wide};
use epochflow::metrics::{Auc, BinaryAccuracy, MeanAveragePrecision};
use epochflow::nn::Meter;
use epochflow::optim::schedule::{Constant, Decay, Progress, Schedule};
use epochflow::prelude::*;
use epochflow::tch::Kind;

use crate::benchmark::Clock;
use crate::feature_file::{FeatureFile, ModelType, Settings};
use crate::generated::PLANTED;

pub const PROBABILITY: &str = "probability";
const MAP: MeanAveragePrecision = MeanAveragePrecision::new(12);

pub struct WideAndDeep {
    file: FeatureFile,
    wide: Option<Wide>,
    deep: Option<Deep>,
    meters: [Meter; 2],
    /// The MAP of three rankings: by the model, by the model and the leak, and by generated data's true
    /// score.
    maps: [Option<Meter>; 3],
    clock: Option<Clock>,
}

struct Deep {
    input: DeepInput,
    hidden: Vec<(Dense, Dropout)>,
    output: Dense,
}

impl Deep {
    fn new(vars: &Vars, file: &FeatureFile, settings: &Settings) -> Result<Self> {
        let input = DeepInput::new(vars / "input", &file.features)?;
        let vars = vars.with_convention(Convention::Keras);
        let mut hidden = Vec::new();
        let mut inputs = input.width();
        for (at, &units) in settings.deep_hidden_units.iter().enumerate() {
            let layer = Dense::new(&vars / "hidden" / at, inputs, units.into())?;
            inputs = units.into();
            hidden.push((layer, Dropout::new(&vars / "dropout" / at, settings.deep_dropout)?));
        }
        Ok(Self { input, hidden, output: Dense::new(&vars / "output", inputs, 1)? })
    }
}

impl WideAndDeep {
    pub fn new(
        vars: &Vars,
        file: &FeatureFile,
        settings: &Settings,
        is_planted: bool,
        clock: Option<Clock>,
    ) -> Result<Self> {
        let maps = [
            ("map", file.group.is_some()),
            ("map_with_leak", file.leak.is_some()),
            ("planted_map", is_planted),
        ];
        let has_wide = settings.model_type != ModelType::Deep;
        let has_deep = settings.model_type != ModelType::Wide;
        Ok(Self {
            file: file.clone(),
            wide: if has_wide { Some(Wide::new(vars / "wide", &file.features)?) } else { None },
            deep: if has_deep { Some(Deep::new(&(vars / "deep"), file, settings)?) } else { None },
            meters: [vars.metric("auc", Auc), vars.metric("accuracy", BinaryAccuracy::LOGITS)],
            maps: maps.map(|(name, is_wanted)| is_wanted.then(|| vars.metric(name, MAP))),
            clock,
        })
    }

    /// Returns the logits as `[rows, 1]`.
    fn logits(&self, batch: &MicroBatch) -> Result<Tensor> {
        let values = self.file.features.encode(batch)?;
        let mut parts = Vec::new();
        if let Some(wide) = &self.wide {
            parts.push(wide.forward(&values, batch)?);
        }
        if let Some(Deep { input, hidden, output }) = &self.deep {
            let mut units = input.forward(&values, batch)?;
            for (layer, dropout) in hidden {
                units = dropout.forward(&layer.forward(&units)?.f_relu_()?, batch)?;
            }
            parts.push(output.forward(&units)?);
        }
        Ok(parts.into_iter().reduce(|wide, deep| wide + deep).expect("every type of model has a part"))
    }

    fn measure(&self, batch: &MicroBatch, logits: &Tensor, labels: &Tensor) -> Result<()> {
        self.meters.iter().try_for_each(|meter| meter.update(logits, labels, batch))?;
        let (Some(group), [Some(map), with_leak, planted]) = (&self.file.group, &self.maps) else {
            return Ok(());
        };
        map.update_by(logits, labels, group, batch)?;
        if let Some((meter, leak)) = with_leak.as_ref().zip(self.file.leak.as_ref()) {
            // The leak is -1 where it was not worked out.
            let scores = logits.to_kind(Kind::Double).sigmoid() + batch.floats(leak, 1)?.clamp_min(0.0);
            meter.update_by(&scores, labels, group, batch)?;
        }
        if let Some(meter) = planted {
            meter.update_by(&batch.floats(PLANTED, 1)?, labels, group, batch)?;
        }
        Ok(())
    }
}

impl Model for WideAndDeep {
    fn loss(&self, batch: &MicroBatch) -> Result<Loss> {
        if let Some(clock) = &self.clock {
            clock.begin(batch);
        }
        let logits = self.logits(batch)?;
        let labels = self.file.label.read(batch)?;
        if !batch.is_training() {
            self.measure(batch, &logits, &labels)?;
        }
        Ok(Loss::binary_cross_entropy(&logits, &labels)?.named("log_loss"))
    }

    fn predict(&self, batch: &MicroBatch) -> Result<Predictions> {
        Predictions::new().tensor(PROBABILITY, &self.logits(batch)?.sigmoid().view([-1]))
    }
}

/// NVIDIA's warmup over so many epochs, which starts at a rate of 0.
#[derive(Debug)]
struct Ramp(f64);

impl Schedule for Ramp {
    fn rate(&self, base: f64, progress: &Progress) -> f64 {
        if progress.epochs < self.0 { base * progress.epochs / self.0 } else { base }
    }

    fn check(&self) -> Result<()> {
        if !(self.0.is_finite() && self.0 >= 0.0) {
            return Err(Error::user(format!("the length of the warmup is {}; choose 0 or more", self.0)));
        }
        Ok(())
    }
}

/// Returns FTRL for the wide part, and Adagrad with a warmup for the deep part.
pub fn recipe(settings: &Settings) -> Recipe {
    let wide = Ftrl::new(settings.linear_learning_rate)
        .l1(settings.linear_l1_regularization)
        .l2(settings.linear_l2_regularization);
    let deep = Recipe::new(Adagrad::new(settings.deep_learning_rate));
    let warmup = Length::Epochs(settings.deep_warmup_epochs);
    let deep = if settings.deep_decay {
        deep.schedule(Decay::linear(Length::Epochs(settings.num_epochs.max(1) as f64)).warmup(warmup))
    } else {
        deep.schedule(Ramp(settings.deep_warmup_epochs))
    };
    match settings.model_type {
        ModelType::Wide => Recipe::new(wide),
        ModelType::Deep => deep,
        ModelType::WideNDeep => deep.group("wide.*", wide, Constant),
    }
}
