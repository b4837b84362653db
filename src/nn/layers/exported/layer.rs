//! An exported module as a layer.

use std::borrow::Borrow;
use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;
use std::sync::Arc;

use tch::{Device, Tensor};

use super::interpreter::as_tensor;
use super::lora::{Adapter, LoraConfig};
use super::module::{Module, StateTensor};
use super::program::{Input, Output, Program};
use crate::device::{FixedModes, Value, version};
use crate::nn::batch_norm_mode::BatchNormMode;
use crate::nn::layers::fixed_modes::{allow_rnn_backward_in_eval, warn_of_fixed_modes};
use crate::nn::micro_batch::MicroBatch;
use crate::nn::vars::{LoadedFile, Vars};
use crate::{Error, Result};

/// A PyTorch module from `torch.export` as a layer. It also takes a folder from `epochflow import`, as a part of a larger
/// model; [`Pretrained`](crate::nn::Pretrained) fine-tunes such a model as a whole.
///
/// Its parameters and buffers become the model's, under their names in PyTorch, and tied ones stay tied. Its
/// BatchNorm is [global](BatchNormMode::Global), and its dropout follows the micro-batches. No Python runs, and
/// nothing is unpickled. A graph is still a program, so load only one that you trust.
///
/// ```
/// use epochflow::data::Tokenizer;
/// use epochflow::nn::Exported;
/// use epochflow::prelude::*;
/// # let folder = "tests/fixtures/imported-1";
/// # let file = tempfile::Builder::new().suffix(".jsonl").tempfile()?;
/// # std::fs::write(&file, r#"{"text": "good soup", "label": 1}"#)?;
/// # let texts = file.path();
///
/// let classifier = move |vars: &Vars| {
///     let bert = Exported::load(vars / "bert", folder)?;
///     Ok(move |batch: &MicroBatch| {
///         let ([ids, types], mask) = batch.padded(["input_ids", "token_type_ids"])?;
///         let inputs = [("input_ids", &ids), ("token_type_ids", &types), ("attention_mask", &mask)];
///         Loss::cross_entropy(&bert.call(&inputs, batch)?["logits"], &batch.classes("label", 3)?)
///     })
/// };
/// let data = Pipeline::read(texts).tokenize(&Tokenizer::load(folder)?, ["text"]);
/// data.train(classifier, Adam::new(1e-4)).run(Cluster::workers(1))?;
/// # Ok::<(), Error>(())
/// ```
#[doc(alias("ExportedProgram", "pt2"))]
pub struct Exported {
    module: Arc<Module>,
    /// This replica's tensor for each of the module's.
    tensors: Vec<Tensor>,
    /// For each program, a tensor for each input that is a constant.
    constants: Vec<Vec<Option<Tensor>>>,
    /// The adapters, by the index of the weight that they adapt.
    adapters: BTreeMap<usize, Adapter>,
    /// Its path among the model's names.
    name: String,
    device: Device,
    trains: bool,
}

impl Exported {
    /// Loads a folder with `train.pt2` and `eval.pt2`, or one such file for both modes. Every process must be able
    /// to read it, and all must have the same graphs.
    ///
    /// An operator that cannot be run is an error here, before training starts.
    pub fn load<'a>(vars: impl Borrow<Vars<'a>>, path: impl AsRef<Path>) -> Result<Self> {
        let vars = vars.borrow();
        let path = path.as_ref();
        let earlier =
            vars.first_build.into_iter().flat_map(|declared| &declared.files).find(|file| file.path == path);
        let (module, values) = match earlier.and_then(|file| file.content.clone().downcast::<Module>().ok()) {
            // Binding a replica to the process's weights replaces its memory, so that is never touched.
            Some(module) => {
                let empty = |tensor: &StateTensor| {
                    Tensor::f_empty(&tensor.stored.shape[..], (tensor.stored.kind, vars.device()))
                };
                let values = module.tensors.iter().map(empty).collect::<Result<_, _>>()?;
                (module, values)
            }
            None => {
                let module = Module::read(path)?;
                let values = module.values()?;
                (Arc::new(module), values)
            }
        };
        let fingerprint =
            module.programs.iter().fold(0, |all: u64, program| all.rotate_left(1) ^ program.fingerprint);
        vars.declared.borrow_mut().files.push(LoadedFile {
            path: path.to_owned(),
            content: module.clone(),
            fingerprint,
        });
        let tensors = module.tensors.iter().zip(values).map(|(tensor, value)| declare(vars, tensor, value));
        Ok(Self {
            tensors: tensors.collect::<Result<_>>()?,
            constants: module
                .programs
                .iter()
                .map(|program| program.constants(vars.device()))
                .collect::<Result<_>>()?,
            module,
            adapters: BTreeMap::new(),
            name: vars.name(),
            device: vars.device(),
            trains: true,
        })
    }

    /// Also trains the parameters that were exported with `requires_grad=False`.
    pub fn unfrozen(self) -> Result<Self> {
        for (tensor, _) in
            self.tensors.iter().zip(&self.module.tensors).filter(|(_, about)| about.is_parameter)
        {
            let _ = tensor.f_set_requires_grad(true)?;
        }
        Ok(self)
    }

    /// Runs the evaluation graph while the model trains too: no dropout, and BatchNorm's statistics as they were
    /// exported.
    ///
    /// On a GPU, a module with an RNN turns cuDNN off for the process, with a warning.
    pub fn always_eval(self) -> Self {
        allow_rnn_backward_in_eval(
            self.module.indices.iter().map(|(name, &index)| (&name[..], &self.tensors[index])),
        );
        Self { trains: false, ..self }
    }

    /// Adds low-rank adapters to its linear layers. `vars` must be those that it was loaded on. A weight with any other
    /// use, such as an output layer tied to an embedding, gets none.
    ///
    /// A layer then computes `weight + alpha / rank · lora_B.weight · lora_A.weight`. As in PEFT, the module's own
    /// parameters are frozen, but for those that the recipe [unfreezes](crate::optim::Recipe::unfreeze) or puts in a
    /// group. [`Weights::save_merged`](crate::nn::Weights::save_merged) merges the adapters.
    #[doc(alias("peft", "get_peft_model"))]
    pub fn lora<'a>(self, vars: impl Borrow<Vars<'a>>, config: &LoraConfig) -> Result<Self> {
        self.lora_except_head(vars.borrow(), config, &[])
    }

    /// Works like [`lora`](Self::lora), but neither adapts nor freezes the parameters of the `head`.
    pub(in crate::nn) fn lora_except_head(
        mut self,
        vars: &Vars,
        config: &LoraConfig,
        head: &[String],
    ) -> Result<Self> {
        if vars.name() != self.name || !self.adapters.is_empty() {
            return Err(Error::user("add LoRA once, and on the `Vars` that the module was loaded on"));
        }
        config.check()?;
        let targets = &config.targets;
        let is_named =
            |weight: &str, target: &str| format!(".{weight}").ends_with(&format!(".{target}.weight"));
        let mut linear = Vec::new();
        for (index, StateTensor { names, stored, is_parameter }) in self.module.tensors.iter().enumerate() {
            if !is_parameter || names.iter().any(|name| head.contains(name)) {
                continue;
            }
            let (layer, last) = vars.locate(&names[0]);
            vars.declared.borrow_mut().lora_bases.insert(layer.path().path(last));
            let (&[rows, columns], Some(is_transposed)) = (&stored.shape[..], self.linear_use(index)) else {
                continue;
            };
            linear.extend(names);
            if targets.is_empty()
                || names.iter().any(|name| targets.iter().any(|target| is_named(name, target)))
            {
                self.adapters
                    .insert(index, Adapter::new(vars, &names[0], (rows, columns), is_transposed, config));
            }
        }
        if let Some(target) = targets.iter().find(|target| !linear.iter().any(|name| is_named(name, target)))
        {
            let some: Vec<_> = linear.iter().take(6).map(|name| name.trim_end_matches(".weight")).collect();
            return Err(Error::settings(format!(
                "LoRA has the target {target:?}, and no linear layer's name ends in that; their names are like {some:?}"
            )));
        }
        if self.adapters.is_empty() {
            return Err(Error::settings(
                "the module has no linear layer that LoRA can adapt; train it without LoRA",
            ));
        }
        Ok(self)
    }

    /// Returns the names of the inputs: those of `forward`'s arguments, with dots before the keys and positions within
    /// one. Arguments that were neither tensors nor dynamic are part of the graph, and are left out.
    pub fn inputs(&self) -> Vec<&str> {
        self.module.programs[0].signature.input_names().collect()
    }

    /// Calls a module that takes one tensor and returns one.
    pub fn forward(&self, input: &Tensor, batch: &MicroBatch) -> Result<Tensor> {
        let (program, _) = self.program(batch);
        let name = program.signature.input_names().next().unwrap_or_default();
        let mut outputs = self.call(&[(name, input)], batch)?;
        match outputs.pop_first() {
            Some((_, output)) if outputs.is_empty() => Ok(output),
            _ => Err(Error::user(format!(
                "{:?} returns {:?}, not one tensor; use Exported::call",
                program.path, program.signature.outputs
            ))),
        }
    }

    /// Calls the module with its [`inputs`](Self::inputs), and returns its outputs by their keys, such as `logits`,
    /// or by their positions, from `0`. Nested ones are joined by dots, and those that are `None` are left out.
    ///
    /// Masks and narrower whole numbers are converted to the types that it was exported with. Other types, and
    /// shapes that the graph does not hold for, are errors.
    pub fn call(&self, inputs: &[(&str, &Tensor)], batch: &MicroBatch) -> Result<BTreeMap<String, Tensor>> {
        self.warn(batch);
        let (program, constants) = self.program(batch);
        let outer = batch.libtorch_batch_norm_mode.replace(Some(BatchNormMode::Global));
        let outputs = self.run(program, constants, inputs);
        batch.libtorch_batch_norm_mode.set(outer);
        outputs.map_err(|error| error.within(format!("{:?}", program.path)))
    }

    fn program(&self, batch: &MicroBatch) -> (&Program, &[Option<Tensor>]) {
        let at = if self.trains && batch.is_training() { 0 } else { self.constants.len() - 1 };
        (&self.module.programs[at], &self.constants[at])
    }

    fn warn(&self, batch: &MicroBatch) {
        self.module.warnings.iter().for_each(|warning| batch.warn(warning));
        let advice = "give a folder with train.pt2 exported in train() and eval.pt2 in eval()";
        let last = self.module.programs.len() - 1;
        for (at, Program { path, fixed_modes, .. }) in self.module.programs.iter().enumerate() {
            // A training graph may well have some layers in `eval()`.
            let evaluation = at == 0 && fixed_modes.evaluation && !fixed_modes.training;
            let modes = FixedModes { training: at == last && fixed_modes.training, evaluation };
            warn_of_fixed_modes(modes, self.trains, path, advice, batch);
        }
    }

    fn run(
        &self,
        program: &Program,
        constants: &[Option<Tensor>],
        inputs: &[(&str, &Tensor)],
    ) -> Result<BTreeMap<String, Tensor>> {
        let mut given = program.signature.arrange(inputs)?.into_iter();
        let mut values = Vec::new();
        let mut adapters = Vec::new();
        for (input, constant) in program.inputs.iter().zip(constants) {
            let index = self.state_index(input);
            values.push(match index.map(|index| &self.tensors[index]).or(constant.as_ref()) {
                Some(tensor) => Value::Tensor(tensor.shallow_clone()),
                None if matches!(input, Input::User) => given.next().expect("the signature has each of them"),
                None => Value::None,
            });
            if !self.adapters.is_empty() {
                adapters.push(index.and_then(|index| self.adapters.get(&index)));
            }
        }
        let versions: Vec<_> = constants.iter().map(|constant| constant.as_ref().map(version)).collect();
        let results = program.graph.run(values.clone(), &adapters, self.device)?;

        let mut names = program.signature.outputs.iter();
        let mut outputs = BTreeMap::new();
        for (output, result) in program.outputs.iter().zip(results) {
            match (output, as_tensor(result)?) {
                // Our kernels' layouts must not reach a caller who uses `view`.
                (Output::User, result) => outputs.extend(
                    names.next().cloned().zip(result.map(|result| result.f_contiguous()).transpose()?),
                ),
                (Output::Mutation(input), result) => {
                    if let (Value::Tensor(target), Some(result)) = (&mut values[*input], result) {
                        tch::no_grad(|| target.f_copy_(&result))?;
                    }
                }
            }
        }
        for ((input, constant), before) in program.inputs.iter().zip(constants).zip(versions) {
            if let Input::Constant { name, .. } = input
                && constant.as_ref().map(version) != before
            {
                return Err(Error::user(format!(
                    "it changes {name:?}, which no checkpoint would hold; register it as a persistent buffer"
                )));
            }
        }
        Ok(outputs)
    }

    fn state_index(&self, input: &Input) -> Option<usize> {
        if let Input::State { name, .. } = input { Some(self.module.indices[name]) } else { None }
    }

    /// Returns whether a tensor is transposed, if both graphs use it only as the weight of linear layers.
    fn linear_use(&self, tensor: usize) -> Option<bool> {
        let mut uses = self.module.programs.iter().flat_map(|program| {
            let inputs = program
                .inputs
                .iter()
                .enumerate()
                .filter(|(_, input)| self.state_index(input) == Some(tensor));
            inputs.flat_map(|(at, _)| program.graph.uses_of(at))
        });
        let first = uses.next()?;
        first.filter(|_| uses.all(|other| other == first))
    }
}

fn declare(
    vars: &Vars,
    StateTensor { names, stored, is_parameter }: &StateTensor,
    value: Tensor,
) -> Result<Tensor> {
    let (layer, last) = vars.locate(&names[0]);
    for name in &names[1..] {
        let (other, name) = vars.locate(name);
        other.tie(name, &layer.path().path(last));
    }
    let tensor = layer.path().add(last, value.f_to_device(vars.device())?, *is_parameter);
    Ok(tensor.f_set_requires_grad(*is_parameter && stored.requires_grad)?)
}

impl fmt::Debug for Exported {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_tuple("Exported").field(&self.module.programs[0].path).finish()
    }
}
