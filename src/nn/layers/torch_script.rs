//! A module that was scripted or traced in PyTorch.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fs::File;
use std::path::{Path, PathBuf};

use tch::{CModule, IValue, Kind, Tensor};

use super::exported::is_exported;
use super::fixed_modes::{allow_rnn_backward_in_eval, warn_of_fixed_modes};
use crate::device::{FixedModes, script_buffers, script_fixed_modes};
use crate::nn::micro_batch::MicroBatch;
use crate::nn::vars::Vars;
use crate::{Error, Result};

/// A module from `torch.jit.script(module).save(file)`, as a layer.
///
/// Its parameters and buffers become the model's, under their names in PyTorch. Its dropout follows the
/// micro-batches, and its BatchNorm is local unless the [recipe](crate::optim::Recipe::batch_norm) says otherwise.
/// A traced module stays in the mode that it was traced in, and the run warns of that.
///
/// The file is a program, so load only one that you trust. PyTorch has deprecated TorchScript, and does not
/// support writing it under Python 3.14 and later. For new work, use [`Exported`](super::Exported).
#[derive(Debug)]
#[doc(alias("CModule", "ScriptModule", "jit"))]
pub struct TorchScript {
    module: RefCell<CModule>,
    buffers: Vec<(String, Tensor)>,
    trains: bool,
    path: PathBuf,
    fixed_modes: FixedModes,
}

impl TorchScript {
    /// Loads the module from `file`, which every process must be able to read.
    pub fn load(vars: Vars, file: impl AsRef<Path>) -> Result<Self> {
        let path = file.as_ref();
        if is_exported(path) {
            return Err(Error::data(format!(
                "{path:?} comes from torch.export, not from TorchScript; load it with nn::Exported"
            )));
        }
        let mut file = File::open(path).map_err(|cause| Error::file("read", path, cause))?;
        let module = CModule::load_data_on_device(&mut file, vars.device()).map_err(|cause| {
            let cause = Error::from(cause);
            Error::data(format!("{path:?} is not a TorchScript module ({cause}); save it with torch.jit.script(module).save(file)"))
        })?;
        let parameters = module.named_parameters()?.into_iter().map(|named| (named, true));
        let mut seen = BTreeMap::<_, String>::new();
        for ((name, tensor), is_parameter) in
            parameters.chain(script_buffers(&module).into_iter().map(|named| (named, false)))
        {
            let (place, last) = vars.locate(&name);
            let memory = (tensor.data_ptr(), tensor.size());
            // Tied weights have the same memory and shape.
            if tensor.numel() > 0
                && let Some(original) = seen.get(&memory)
            {
                place.alias(last, original);
                continue;
            }
            seen.insert(memory, place.path().path(last));
            if is_parameter && tensor.f_kind()? != Kind::Float {
                return Err(Error::data(format!(
                    "{name:?} in {path:?} is {:?}; export the module after calling float()",
                    tensor.kind()
                )));
            }
            let trains = tensor.requires_grad();
            let _ = place.path().add(last, tensor, is_parameter).f_set_requires_grad(trains)?;
        }
        Ok(Self {
            buffers: script_buffers(&module),
            fixed_modes: script_fixed_modes(&module)?,
            module: RefCell::new(module),
            trains: true,
            path: path.to_owned(),
        })
    }

    /// Also trains the parameters that were exported with `requires_grad=False`.
    pub fn unfrozen(self) -> Result<Self> {
        for (_, parameter) in self.module.borrow().named_parameters()? {
            let _ = parameter.f_set_requires_grad(true)?;
        }
        Ok(self)
    }

    /// Keeps the module in `eval()` while the model trains: no dropout, and BatchNorm's statistics
    /// as they were exported. It then does not depend on the worker count.
    ///
    /// On a GPU, a module with an RNN turns cuDNN off for the process, with a warning.
    pub fn always_eval(self) -> Self {
        let parameters = self.module.borrow().named_parameters().unwrap_or_default();
        allow_rnn_backward_in_eval(parameters.iter().map(|(name, tensor)| (&name[..], tensor)));
        Self { trains: false, ..self }
    }

    /// Calls the module's `forward`, which must take one tensor and return one.
    pub fn forward(&self, input: &Tensor, batch: &MicroBatch) -> Result<Tensor> {
        match self.call("forward", &[IValue::Tensor(input.shallow_clone())], batch)? {
            IValue::Tensor(output) => Ok(output),
            _ => Err(Error::user("the module does not return one tensor; use TorchScript::call")),
        }
    }

    /// Calls any exported method, on any values.
    pub fn call(&self, method: &str, inputs: &[IValue], batch: &MicroBatch) -> Result<IValue> {
        let advice = "export both modes for nn::Exported, as `epochflow import` does";
        warn_of_fixed_modes(self.fixed_modes, self.trains, &self.path, advice, batch);
        let mut module = self.module.borrow_mut();
        if self.trains && batch.is_training() { module.f_set_train() } else { module.f_set_eval() }?;
        // The graph optimiser changes the graph after the first calls, so a resumed run would round
        // differently.
        tch::jit::f_set_graph_executor_optimize(false)?;
        let output = module.method_is(method, inputs)?;
        match self
            .buffers
            .iter()
            .zip(script_buffers(&module))
            .find(|((_, was), (_, is))| was.data_ptr() != is.data_ptr())
        {
            Some(((name, _), _)) => Err(Error::user(format!(
                "the module assigns to its buffer {name:?}, which replicas then cannot share; change it in place"
            ))),
            None => Ok(output),
        }
    }
}
