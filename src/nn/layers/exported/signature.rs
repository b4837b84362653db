//! The names and shapes of a graph's inputs, and the check of those that a model passes.

use std::collections::BTreeMap;

use tch::{Kind, Tensor};

use super::guards::Guard;
use super::schema::{self, CallSignature, ExportedProgram, InputSpec, Size, TreeSpec, damaged, from_json};
use crate::device::Value;
use crate::{Error, Result};

pub(super) struct Signature {
    inputs: Vec<Input>,
    guards: Vec<Guard>,
    /// The code of the guards that cannot be evaluated.
    pub(super) unchecked_guards: Vec<String>,
    /// The names of the values that the module returns, in their order.
    pub(super) outputs: Vec<String>,
}

struct Input {
    name: String,
    /// A tensor's type and shape. An input that is a number has none.
    tensor: Option<(Kind, Vec<Dimension>)>,
}

enum Dimension {
    Fixed(i64),
    /// Dimensions with equal expressions have equal sizes.
    Dynamic {
        expression: String,
        least: i64,
        most: i64,
    },
}

impl Signature {
    pub(super) fn new(program: &ExportedProgram) -> Result<Self> {
        let module = &program.graph_module;
        let call = module.module_call_graph.first().and_then(|call| call.signature.as_ref());
        let call = call.ok_or_else(|| damaged("it has no signature"))?;
        let mut names = input_names(call)?.into_iter();
        let mut inputs = Vec::new();
        for spec in &module.signature.input_specs {
            let mut next_name = || names.next().ok_or_else(|| damaged("an input has no name"));
            match spec {
                InputSpec::UserInput { arg } => inputs.push(Input::new(next_name()?, arg, program)?),
                InputSpec::ConstantInput(_) => drop(next_name()?),
                _ => {}
            }
        }
        let names: Vec<_> = inputs.iter().map(|input| &input.name[..]).collect();
        let mut guards = Vec::new();
        let mut unchecked_guards = Vec::new();
        for code in program.guards_code.iter().filter(|code| Guard::matters(code)) {
            match Guard::parse(code, &names) {
                Some(guard) => guards.push(guard),
                None => unchecked_guards.push(code.clone()),
            }
        }
        let outputs = match tree(&call.out_spec)? {
            TreeSpec { container: None, .. } => vec!["0".to_owned()],
            spec => leaves(&spec, None),
        };
        Ok(Self { inputs, guards, unchecked_guards, outputs })
    }

    pub(super) fn input_names(&self) -> impl Iterator<Item = &str> {
        self.inputs.iter().map(|input| &input.name[..])
    }

    /// Checks what a model passes, and returns it in the graph's order and types.
    pub(super) fn arrange(&self, given: &[(&str, &Tensor)]) -> Result<Vec<Value>> {
        let find =
            |input: &Input| given.iter().find(|(name, _)| *name == input.name).map(|(_, tensor)| *tensor);
        let tensors: Option<Vec<_>> = self.inputs.iter().map(find).collect();
        let Some(tensors) = tensors.filter(|_| given.len() == self.inputs.len()) else {
            return Err(Error::user(format!(
                "it takes the inputs {:?}, and got {:?}; pass each of them once",
                Vec::from_iter(self.input_names()),
                Vec::from_iter(given.iter().map(|(name, _)| name))
            )));
        };
        let mut known = BTreeMap::new();
        let values =
            self.inputs.iter().zip(&tensors).map(|(input, tensor)| input.convert(tensor, &mut known));
        let values = values.collect::<Result<Vec<_>>>()?;
        let shapes: Vec<_> = tensors.iter().map(|tensor| tensor.size()).collect();
        let size = |input: usize, dimension: Option<usize>| match (&values[input], dimension) {
            (Value::Int(number), None) => Some(*number),
            (_, dimension) => shapes[input].get(dimension?).copied(),
        };
        match self.guards.iter().find(|guard| !guard.holds(&size)) {
            Some(Guard { code, .. }) => Err(Error::user(format!(
                "it was exported for inputs with {code}, and got the shapes {:?}; pad or cut the inputs to fit, or \
                 export a model that does not branch on that size",
                BTreeMap::from_iter(self.input_names().zip(&shapes))
            ))),
            None => Ok(values),
        }
    }
}

impl Input {
    fn new(name: String, argument: &schema::Argument, program: &ExportedProgram) -> Result<Self> {
        let schema::Argument::Tensor(value) = argument else { return Ok(Self { name, tensor: None }) };
        let meta = program.graph_module.graph.tensor_values.get(&value.name);
        let meta = meta.ok_or_else(|| damaged(format!("the input {name:?} has no shape")))?;
        let dimension = |size: &Size| match size {
            Size::Fixed(size) => Dimension::Fixed(*size),
            Size::Dynamic { expr_str } => {
                let symbol = expr_str.strip_prefix("Symbol('").and_then(|rest| rest.split('\'').next());
                let range = symbol
                    .and_then(|symbol| program.range_constraints.get(symbol))
                    .copied()
                    .unwrap_or_default();
                Dimension::Dynamic {
                    expression: expr_str.clone(),
                    // Every range starts at 2 or more, yet the graph runs on less.
                    least: range.min_val.filter(|&least| least > 2.0).map_or(0, |least| least as i64),
                    most: range.max_val.map_or(i64::MAX, |most| most as i64),
                }
            }
        };
        Ok(Self { name, tensor: Some((meta.dtype.kind()?, meta.sizes.iter().map(dimension).collect())) })
    }

    /// `known` has the size of each dynamic dimension that an earlier input has had.
    fn convert<'a>(&'a self, tensor: &Tensor, known: &mut BTreeMap<&'a str, i64>) -> Result<Value> {
        let shape = tensor.size();
        let refuse = |problem: String| {
            Error::user(format!(
                "its input {:?} got {:?} of the shape {shape:?}; {problem}",
                self.name,
                tensor.kind()
            ))
        };
        let Some((kind, dimensions)) = &self.tensor else {
            if tensor.numel() != 1 || tensor.f_is_floating_point()? {
                return Err(refuse("give one whole number".to_owned()));
            }
            return Ok(Value::Int(tensor.f_reshape([1])?.f_int64_value(&[0])?));
        };
        if shape.len() != dimensions.len() {
            return Err(refuse(format!("give {} dimensions", dimensions.len())));
        }
        for (at, (dimension, &size)) in dimensions.iter().zip(&shape).enumerate() {
            let wanted = match dimension {
                Dimension::Fixed(fixed) if size != *fixed => {
                    format!(
                        "be {fixed}, unless you export it with {{{at}: Dim.AUTO}} in dynamic_shapes, from an example above 1"
                    )
                }
                Dimension::Dynamic { most, .. } if size > *most => format!("be at most {most}"),
                Dimension::Dynamic { least, .. } if size < *least => format!("be at least {least}"),
                Dimension::Dynamic { expression, .. } if *known.entry(expression).or_insert(size) != size => {
                    format!("be {}, as in an earlier input", known[&expression[..]])
                }
                _ => continue,
            };
            return Err(refuse(format!("dimension {at} must {wanted}")));
        }
        match (tensor.f_kind()?, *kind) {
            (found, wanted) if found == wanted => Ok(Value::Tensor(tensor.shallow_clone())),
            // These lose nothing. Bytes do not become floats, since pixels would then pass unscaled.
            (Kind::Bool, _)
            | (Kind::Uint8 | Kind::Int8 | Kind::Int16 | Kind::Int, Kind::Int64)
            | (Kind::Half | Kind::BFloat16, Kind::Float) => Ok(Value::Tensor(tensor.f_to_kind(*kind)?)),
            _ => Err(refuse(format!("give {kind:?}"))),
        }
    }
}

/// Names the leaves of the arguments as `forward` does. The spec is a tuple of the positional and the named ones.
fn input_names(call: &CallSignature) -> Result<Vec<String>> {
    let spec = tree(&call.in_spec)?;
    let [positional, named] = &spec.children_spec[..] else {
        return Err(damaged("its inputs have no names"));
    };
    let name = |at: usize| {
        call.forward_arg_names.as_ref().and_then(|names| names.get(at).cloned()).unwrap_or(at.to_string())
    };
    let positional =
        positional.children_spec.iter().enumerate().flat_map(|(at, spec)| leaves(spec, Some(name(at))));
    Ok(positional.chain(leaves(named, None)).collect())
}

fn tree(json: &str) -> Result<TreeSpec> {
    from_json::<(u64, TreeSpec)>(json.as_bytes()).map(|(_, spec)| spec)
}

/// Names each leaf by the keys or positions that lead to it, joined by dots.
fn leaves(spec: &TreeSpec, path: Option<String>) -> Vec<String> {
    if spec.container.is_none() {
        return Vec::from_iter(path);
    }
    let keys: Vec<serde_json::Value> =
        spec.context.as_str().and_then(|keys| serde_json::from_str(keys).ok()).unwrap_or_default();
    let child = |(at, child): (usize, &TreeSpec)| {
        let key = match keys.get(at) {
            Some(serde_json::Value::String(key)) => key.clone(),
            Some(serde_json::Value::Number(key)) => key.to_string(),
            _ => at.to_string(),
        };
        leaves(child, Some(path.iter().chain([&key]).cloned().collect::<Vec<_>>().join(".")))
    };
    spec.children_spec.iter().enumerate().flat_map(child).collect()
}
