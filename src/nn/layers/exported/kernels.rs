//! Our kernels in the place of a graph's nodes.

use tch::Tensor;

use crate::Result;
use crate::device::{self, Activation, AttentionOptions, Value, Window, has_kernels};
use crate::order::Key;

/// It takes an entry for each of the operator's formals, and returns `None` to leave the call to libtorch.
pub(super) type Kernel = fn(&[Option<Value>]) -> Option<Result<Tensor>>;

pub(super) fn find(operator: &str, may_change_layouts: bool) -> Option<Kernel> {
    Some(match operator {
        "aten::linear" => |arguments| linear(arguments, None),
        "aten::addmm" => addmm,
        "aten::layer_norm" => layer_norm,
        "aten::max_pool2d" => max_pool2d,
        _ if !may_change_layouts => return None,
        "aten::dropout" => dropout,
        "aten::scaled_dot_product_attention" => attention,
        "aten::conv2d" => conv2d,
        "aten::view" => reshape,
        _ => return None,
    })
}

fn tensor(argument: &Option<Value>) -> Option<&Tensor> {
    if let Some(Value::Tensor(tensor)) = argument { Some(tensor) } else { None }
}

/// Returns a tensor if the kernels take it.
fn plain(argument: &Option<Value>) -> Option<&Tensor> {
    tensor(argument).filter(|&tensor| has_kernels([tensor]))
}

/// Returns a weight that needs a gradient. A frozen one is left to libtorch, which then saves memory by not keeping the input.
fn trained(weight: &Option<Value>) -> Option<&Tensor> {
    tensor(weight).filter(|weight| weight.requires_grad())
}

fn float(argument: &Option<Value>, default: f64) -> Option<f64> {
    match argument {
        None => Some(default),
        Some(Value::Float(number)) => Some(*number),
        Some(Value::Int(number)) => Some(*number as f64),
        _ => None,
    }
}

fn is_true(argument: &Option<Value>) -> bool {
    matches!(argument, Some(Value::Bool(true)))
}

fn integers(argument: &Option<Value>) -> Option<Vec<i64>> {
    let Some(Value::List(items)) = argument else { return None };
    items.iter().map(|item| if let Value::Int(number) = item { Some(*number) } else { None }).collect()
}

fn pair(argument: &Option<Value>, default: [i64; 2]) -> Option<[i64; 2]> {
    if argument.is_none() { Some(default) } else { integers(argument)?.try_into().ok() }
}

/// Returns a key for each row, from the micro-batch's generator.
fn row_keys(tensor: &Tensor) -> Option<impl Iterator<Item = Key> + use<>> {
    let rows = *tensor.size().first()? as u64;
    let key = Key::new(device::draw_key()?);
    Some((0..rows).map(move |row| key.with(row)))
}

pub(super) fn linear(arguments: &[Option<Value>], activation: Option<Activation>) -> Option<Result<Tensor>> {
    let [input, weight, bias] = arguments else { return None };
    Some(device::linear(plain(input)?, trained(weight)?, tensor(bias), activation))
}

fn addmm(arguments: &[Option<Value>]) -> Option<Result<Tensor>> {
    let [bias, input, weight, None, None] = arguments else { return None };
    let (input, weight) = (plain(input).filter(|input| input.dim() == 2)?, trained(weight)?.f_tr().ok()?);
    Some(device::linear(input, &weight, Some(tensor(bias).filter(|bias| bias.dim() == 1)?), None))
}

fn layer_norm(arguments: &[Option<Value>]) -> Option<Result<Tensor>> {
    let [input, shape, weight, bias, epsilon, _] = arguments else { return None };
    let weight = tensor(weight).filter(|weight| Some(weight.size()) == integers(shape))?;
    Some(device::layer_norm(plain(input)?, weight, tensor(bias), float(epsilon, 1e-5)?))
}

fn max_pool2d(arguments: &[Option<Value>]) -> Option<Result<Tensor>> {
    let [input, kernel, stride, padding, dilation, ceil_mode] = arguments else { return None };
    let kernel = integers(kernel)?.try_into().ok().filter(|_| !is_true(ceil_mode))?;
    let window = Window {
        stride: pair(stride, kernel)?,
        padding: pair(padding, [0; 2])?,
        dilation: pair(dilation, [1; 2])?,
    };
    Some(device::max_pool2d(plain(input)?, kernel, window))
}

fn dropout(arguments: &[Option<Value>]) -> Option<Result<Tensor>> {
    let [input, probability, train] = arguments else { return None };
    let probability = float(probability, 0.0)
        .filter(|&probability| is_true(train) && probability > 0.0 && probability < 1.0)?;
    let input = plain(input)?;
    Some(device::dropout(input, probability, row_keys(input)?.map(Key::rng).collect()))
}

fn attention(arguments: &[Option<Value>]) -> Option<Result<Tensor>> {
    let [query, key, value, mask, probability, is_causal, scale, is_grouped] = arguments else { return None };
    let inputs = [plain(query)?, plain(key)?, plain(value)?];
    let [query, key, value] = inputs.map(|input| input.size4().ok());
    let (query, key, value) = (query?, key?, value?);
    let fits = [key.0, value.0] == [query.0; 2]
        && key.1 == value.1
        && (key.1 == query.1 || is_true(is_grouped) && query.1 % key.1 == 0)
        && tensor(mask).is_none_or(|mask| mask.kind() == tch::Kind::Bool);
    let probability =
        float(probability, 0.0).filter(|probability| fits && (0.0..1.0).contains(probability))?;
    let options = AttentionOptions {
        visible: tensor(mask).map(Tensor::shallow_clone),
        is_causal: is_true(is_causal),
        scale: scale.as_ref().and(float(scale, 0.0)),
        dropout: if probability > 0.0 { Some((probability, row_keys(inputs[0])?.collect())) } else { None },
    };
    Some(device::attention(inputs, options))
}

fn conv2d(arguments: &[Option<Value>]) -> Option<Result<Tensor>> {
    let [input, weight, bias, stride, padding, dilation, groups] = arguments else { return None };
    let window = Window {
        stride: pair(stride, [1; 2])?,
        padding: pair(padding, [0; 2])?,
        dilation: pair(dilation, [1; 2])?,
    };
    let input = plain(input).filter(|input| input.dim() == 4)?;
    Some(device::conv2d(input, tensor(weight)?, tensor(bias), window, float(groups, 1.0)? as i64))
}

fn reshape(arguments: &[Option<Value>]) -> Option<Result<Tensor>> {
    let [input, shape] = arguments else { return None };
    Some(tensor(input)?.f_reshape(integers(shape)?).map_err(Into::into))
}
