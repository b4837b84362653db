//! Runs a graph's nodes in their order, and frees each value after its last use.

use tch::{Device, Tensor};

use super::graph::{Argument, Graph, Node, Target};
use super::kernels;
use super::lora::{Adapter, Product};
use crate::device::{Autocast, Value, activate};
use crate::{Error, Result};

/// The values of one run of a graph.
struct Frame<'a> {
    slots: Vec<Value>,
    device: Device,
    /// The adapter of each input that has one.
    adapters: &'a [Option<&'a Adapter>],
}

impl Graph {
    /// `adapters` is empty, or has an entry for each input.
    pub(super) fn run(
        &self,
        inputs: Vec<Value>,
        adapters: &[Option<&Adapter>],
        device: Device,
    ) -> Result<Vec<Value>> {
        let mut frame = Frame { slots: vec![Value::None; self.slots], device, adapters };
        frame.store(&self.inputs, inputs)?;
        for node in &self.nodes {
            let done = frame.call(self, node).and_then(|results| frame.store(&node.outputs, results));
            done.map_err(|error| error.within(&node.title))?;
            node.last_uses.iter().for_each(|&slot| frame.slots[slot] = Value::None);
        }
        Ok(self.outputs.iter().map(|output| frame.load(output)).collect())
    }
}

impl Frame<'_> {
    fn call(&self, graph: &Graph, node: &Node) -> Result<Vec<Value>> {
        let arguments: Vec<_> =
            node.arguments.iter().map(|one| one.as_ref().map(|one| self.load(one))).collect();
        let operands = || arguments.iter().flatten().cloned().collect::<Vec<_>>();
        match &node.target {
            Target::Aten { operator, kernel, activation, .. } => {
                let adapter = self.adapter_of(graph, node);
                if activation.is_some()
                    && adapter.is_none()
                    && let Some(result) = kernels::linear(&arguments, *activation)
                {
                    return Ok(vec![Value::Tensor(result?)]);
                }
                let mut results = match kernel.and_then(|kernel| kernel(&arguments)) {
                    Some(result) => vec![Value::Tensor(result?)],
                    None => operator.call(&arguments)?,
                };
                if let [Value::Tensor(output)] = &mut results[..] {
                    if let Some((input, adapter)) = adapter
                        && let Some(Value::Tensor(input)) = &arguments[input]
                    {
                        *output = adapter.add_to(output, input)?;
                    }
                    if activation.is_some() {
                        *output = activate(output.shallow_clone(), *activation)?;
                    }
                }
                Ok(results)
            }
            Target::Symbolic(function) => Ok(vec![function.call(&operands())?]),
            Target::GradMode { is_enabled: true, body } => {
                tch::with_grad(|| body.run(operands(), &[], self.device))
            }
            Target::GradMode { is_enabled: false, body } => {
                tch::no_grad(|| body.run(operands(), &[], self.device))
            }
            Target::Autocast { kind, body } => {
                let _autocast = Autocast::to(*kind, self.device);
                body.run(operands(), &[], self.device)
            }
            Target::Cond { branches } => {
                let Ok([condition, Value::List(operands)]) = <[Value; 2]>::try_from(operands()) else {
                    return Err(Error::user("its operands are no list"));
                };
                let holds = as_tensor(condition)?.map_or(Ok(false), |condition| condition.f_is_nonzero())?;
                branches[usize::from(!holds)].run(operands, &[], self.device)
            }
        }
    }

    /// Returns the adapter of a product's weight, and the place of the product's input among its arguments.
    fn adapter_of(&self, graph: &Graph, node: &Node) -> Option<(usize, &Adapter)> {
        let Product { input, weight, .. } = Product::of(node).filter(|_| !self.adapters.is_empty())?;
        let at = graph.inputs.iter().position(|input| Some(input) == node.arguments[weight].as_ref())?;
        Some((input, self.adapters[at]?))
    }

    fn load(&self, argument: &Argument) -> Value {
        match argument {
            Argument::Slot(slot) => self.slots[*slot].clone(),
            Argument::List(items) => Value::List(items.iter().map(|item| self.load(item)).collect()),
            Argument::None => Value::None,
            Argument::Int(number) => Value::Int(*number),
            Argument::Float(number) => Value::Float(*number),
            Argument::Bool(truth) => Value::Bool(*truth),
            Argument::Text(text) => Value::Text(text.clone()),
            Argument::Device => Value::Device(self.device),
        }
    }

    fn store(&mut self, places: &[Argument], values: Vec<Value>) -> Result<()> {
        // A block that returns nothing is recorded with one output of `None`.
        if values.len() != places.len() && !places.iter().all(|place| *place == Argument::None) {
            return Err(Error::user(format!(
                "it gives {} values, and gave {} at the export; the model cannot take this shape",
                values.len(),
                places.len()
            )));
        }
        for (place, value) in places.iter().zip(values) {
            match (place, value) {
                (Argument::Slot(slot), value) => self.slots[*slot] = value,
                (Argument::List(places), Value::List(values)) => self.store(places, values)?,
                _ => {}
            }
        }
        Ok(())
    }
}

/// Returns a number as a tensor of no dimensions, and `None` for what is neither.
pub(super) fn as_tensor(value: Value) -> Result<Option<Tensor>> {
    Ok(match value {
        Value::Tensor(tensor) => Some(tensor),
        Value::Int(number) => Some(Tensor::f_from_slice(&[number])?.f_squeeze()?),
        Value::Float(number) => Some(Tensor::f_from_slice(&[number])?.f_squeeze()?),
        Value::Bool(truth) => Some(Tensor::f_from_slice(&[truth])?.f_squeeze()?),
        _ => None,
    })
}
