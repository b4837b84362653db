//! Python's arithmetic on sizes, which graphs and their guards use.

use crate::device::Value;
use crate::{Error, Result};

/// A function on numbers. It gives `None` where Python would raise an error, or need more than 64 bits.
#[derive(Clone, Copy)]
pub(super) struct Function {
    name: &'static str,
    apply: fn(&[Value]) -> Option<Value>,
}

const fn function(name: &'static str, apply: fn(&[Value]) -> Option<Value>) -> Function {
    Function { name, apply }
}

const FUNCTIONS: &[Function] = &[
    function("add", |values| arithmetic(values, i64::checked_add, |a, b| a + b)),
    function("sub", |values| arithmetic(values, i64::checked_sub, |a, b| a - b)),
    function("mul", |values| arithmetic(values, i64::checked_mul, |a, b| a * b)),
    function("floordiv", |values| arithmetic(values, floor_divide, |a, b| (a / b).floor())),
    function("mod", |values| {
        arithmetic(
            values,
            |a, b| a.checked_sub(floor_divide(a, b)?.checked_mul(b)?),
            |a, b| a - (a / b).floor() * b,
        )
    }),
    function("truediv", |values| floats(values).filter(|[_, b]| *b != 0.0).map(|[a, b]| Value::Float(a / b))),
    function("pow", |values| match whole(values) {
        Some([base, exponent]) if exponent >= 0 => {
            base.checked_pow(exponent.try_into().ok()?).map(Value::Int)
        }
        _ => floats(values).map(|[base, exponent]| Value::Float(base.powf(exponent))),
    }),
    function("max", |values| fold(values, |a, b| Some(a.max(b)), f64::max)),
    function("min", |values| fold(values, |a, b| Some(a.min(b)), f64::min)),
    function("lshift", |values| {
        let [value, by] = whole(values)?;
        value.checked_mul(2_i64.checked_pow(by.try_into().ok()?)?).map(Value::Int)
    }),
    function("rshift", |values| {
        whole(values).and_then(|[value, by]| value.checked_shr(by.try_into().ok()?)).map(Value::Int)
    }),
    function("and_", |values| bitwise(values, |a, b| a & b)),
    function("or_", |values| bitwise(values, |a, b| a | b)),
    function("eq", |values| compare(values, std::cmp::Ordering::is_eq)),
    function("ne", |values| compare(values, std::cmp::Ordering::is_ne)),
    function("lt", |values| compare(values, std::cmp::Ordering::is_lt)),
    function("le", |values| compare(values, std::cmp::Ordering::is_le)),
    function("gt", |values| compare(values, std::cmp::Ordering::is_gt)),
    function("ge", |values| compare(values, std::cmp::Ordering::is_ge)),
    function("not", |values| floats(values).map(|[value]| Value::Bool(value == 0.0))),
    function("pos", |values| values.first().cloned()),
    function("neg", |values| match whole(values) {
        Some([value]) => value.checked_neg().map(Value::Int),
        None => floats(values).map(|[value]| Value::Float(-value)),
    }),
    function("float", |values| floats(values).map(|[value]| Value::Float(value))),
    function("sqrt", |values| floats(values).map(|[value]| Value::Float(value.sqrt()))),
    function("int", |values| rounded(values, f64::trunc)),
    function("trunc", |values| rounded(values, f64::trunc)),
    function("floor", |values| rounded(values, f64::floor)),
    function("ceil", |values| rounded(values, f64::ceil)),
    function("round", |values| rounded(values, f64::round_ties_even)),
    function("ite", |values| {
        let [condition, then, otherwise] = values else { return None };
        Some(if float(condition)? != 0.0 { then } else { otherwise }.clone())
    }),
    function("getitem", |values| match values {
        [Value::List(items), Value::Int(index)] => items.get(usize::try_from(*index).ok()?).cloned(),
        _ => None,
    }),
];

impl Function {
    /// Finds a function by a name such as `_operator.add`, `math.trunc`, `torch.sym_max` or `max`.
    pub(super) fn find(target: &str) -> Option<Self> {
        let modules = ["_operator.", "math.", "builtins.", "torch.sym_", "torch._sym_"];
        let name = modules.iter().find_map(|module| target.strip_prefix(module)).unwrap_or(target);
        FUNCTIONS.iter().find(|function| function.name == name).copied()
    }

    pub(super) fn call(self, values: &[Value]) -> Result<Value> {
        (self.apply)(values).ok_or_else(|| Error::user(format!("{} has no result for {values:?}", self.name)))
    }
}

fn integer(value: &Value) -> Option<i64> {
    match value {
        Value::Int(number) => Some(*number),
        Value::Bool(truth) => Some(i64::from(*truth)),
        _ => None,
    }
}

fn float(value: &Value) -> Option<f64> {
    if let Value::Float(number) = value { Some(*number) } else { integer(value).map(|number| number as f64) }
}

fn whole<const N: usize>(values: &[Value]) -> Option<[i64; N]> {
    values.iter().map(integer).collect::<Option<Vec<_>>>()?.try_into().ok()
}

fn floats<const N: usize>(values: &[Value]) -> Option<[f64; N]> {
    values.iter().map(float).collect::<Option<Vec<_>>>()?.try_into().ok()
}

fn arithmetic(
    values: &[Value],
    on_whole: fn(i64, i64) -> Option<i64>,
    on_floats: fn(f64, f64) -> f64,
) -> Option<Value> {
    match whole(values) {
        Some([a, b]) => on_whole(a, b).map(Value::Int),
        None => floats(values).map(|[a, b]| Value::Float(on_floats(a, b))),
    }
}

fn fold(
    values: &[Value],
    on_whole: fn(i64, i64) -> Option<i64>,
    on_floats: fn(f64, f64) -> f64,
) -> Option<Value> {
    let (first, rest) = values.split_first()?;
    rest.iter()
        .try_fold(first.clone(), |result, next| arithmetic(&[result, next.clone()], on_whole, on_floats))
}

/// Python rounds a quotient down, where Rust rounds it towards zero.
fn floor_divide(a: i64, b: i64) -> Option<i64> {
    Some(a.checked_div(b)? - i64::from(a % b != 0 && (a < 0) != (b < 0)))
}

fn bitwise(values: &[Value], combine: fn(i64, i64) -> i64) -> Option<Value> {
    let [a, b] = whole(values)?;
    let are_truths = matches!(values, [Value::Bool(_), Value::Bool(_)]);
    Some(if are_truths { Value::Bool(combine(a, b) != 0) } else { Value::Int(combine(a, b)) })
}

fn compare(values: &[Value], holds: fn(std::cmp::Ordering) -> bool) -> Option<Value> {
    let ordering =
        whole(values).map(|[a, b]| a.cmp(&b)).or_else(|| floats(values).and_then(|[a, b]| a.partial_cmp(&b)));
    ordering.map(|ordering| Value::Bool(holds(ordering)))
}

fn rounded(values: &[Value], round: fn(f64) -> f64) -> Option<Value> {
    let from_float = || floats(values).filter(|[value]| value.is_finite()).map(|[value]| round(value) as i64);
    whole(values).map(|[value]| value).or_else(from_float).map(Value::Int)
}
