//! The conditions on its inputs' sizes under which a graph does what its module does.
//!
//! An export follows one branch of each `if` on a size, and records the condition as a Python expression, such as
//! `L['x'].size()[1] % 8 == 0`. With other sizes the graph may well run, and give a wrong result.

use super::symbolic::Function;
use crate::Result;
use crate::device::Value;

/// Python's binary operators with their functions, from the loosest to the tightest. A longer sign comes first.
const LEVELS: [&[(&str, &str)]; 5] = [
    &[("or ", "or_")],
    &[("and ", "and_")],
    &[("==", "eq"), ("!=", "ne"), ("<=", "le"), (">=", "ge"), ("<", "lt"), (">", "gt")],
    &[("+", "add"), ("-", "sub")],
    &[("*", "mul"), ("//", "floordiv"), ("/", "truediv"), ("%", "mod")],
];
const COMPARISONS: usize = 2;
/// This bounds an expression's depth, and so the stack that parsing and evaluating it take.
const MOST_TERMS: usize = 200;

pub(super) struct Guard {
    pub(super) code: String,
    expression: Expression,
}

enum Expression {
    Int(i64),
    Float(f64),
    /// The size of an input in one dimension. An input that is a number has no dimension.
    Size(usize, Option<usize>),
    Call(Function, Vec<Expression>),
}

impl Guard {
    /// Some guards only record what the export has assumed of its own kernels: the inputs' strides, and that no size
    /// derived from theirs is 1. libtorch's operators need neither.
    pub(super) fn matters(code: &str) -> bool {
        !code.ends_with("!= 1") && !code.contains(".stride()") && !code.contains(".storage_offset()")
    }

    /// Returns `None` if the code is beyond this parser. `inputs` has the names of the graph's inputs.
    pub(super) fn parse(code: &str, inputs: &[&str]) -> Option<Self> {
        let mut parser = Parser { rest: code, inputs, terms: 0 };
        let expression = parser.binary(0).filter(|_| parser.rest.trim().is_empty())?;
        Some(Self { code: code.to_owned(), expression })
    }

    /// An export takes every dynamic size to be 2 or more, and its graph runs at 1 too. So a size of 1 passes if
    /// 2 and 3 both would.
    pub(super) fn holds(&self, size: &dyn Fn(usize, Option<usize>) -> Option<i64>) -> bool {
        let holds_with = |one: i64| {
            let value = self.expression.value(&|input, dimension| {
                size(input, dimension).map(|size| if size == 1 { one } else { size })
            });
            matches!(value, Ok(Value::Bool(true)))
        };
        holds_with(1) || (holds_with(2) && holds_with(3))
    }
}

impl Expression {
    fn call(name: &str, arguments: Vec<Self>) -> Option<Self> {
        Some(Self::Call(Function::find(name)?, arguments))
    }

    fn value(&self, size: &dyn Fn(usize, Option<usize>) -> Option<i64>) -> Result<Value> {
        match self {
            Self::Int(number) => Ok(Value::Int(*number)),
            Self::Float(number) => Ok(Value::Float(*number)),
            Self::Size(input, dimension) => Ok(size(*input, *dimension).map_or(Value::None, Value::Int)),
            Self::Call(function, arguments) => {
                function.call(&arguments.iter().map(|one| one.value(size)).collect::<Result<Vec<_>>>()?)
            }
        }
    }
}

struct Parser<'a> {
    rest: &'a str,
    inputs: &'a [&'a str],
    terms: usize,
}

impl<'a> Parser<'a> {
    fn binary(&mut self, level: usize) -> Option<Expression> {
        let Some(operators) = LEVELS.get(level) else { return self.unary() };
        if level == COMPARISONS && self.eat("not ") {
            self.count_term()?;
            return Expression::call("not", vec![self.binary(level)?]);
        }
        let mut left = self.binary(level + 1)?;
        while let Some((_, name)) = operators.iter().find(|(sign, _)| self.eat(sign)) {
            left = Expression::call(name, vec![left, self.binary(level + 1)?])?;
            // Python chains comparisons, which no export writes.
            if level == COMPARISONS {
                break;
            }
        }
        Some(left)
    }

    fn unary(&mut self) -> Option<Expression> {
        self.count_term()?;
        if self.eat("-") {
            return Expression::call("neg", vec![self.unary()?]);
        }
        let base = self.atom()?;
        if self.eat("**") { Expression::call("pow", vec![base, self.unary()?]) } else { Some(base) }
    }

    fn atom(&mut self) -> Option<Expression> {
        if self.eat("(") {
            return self.binary(0).filter(|_| self.eat(")"));
        }
        let word = self.word();
        if word == "L" {
            return self.size();
        }
        if !self.eat("(") {
            return word
                .parse()
                .map(Expression::Int)
                .ok()
                .or_else(|| word.parse().map(Expression::Float).ok());
        }
        let mut arguments = vec![self.binary(0)?];
        while self.eat(",") {
            arguments.push(self.binary(0)?);
        }
        Expression::call(word, arguments).filter(|_| self.eat(")"))
    }

    /// Parses what follows `L`, as in `L['batch']['ids'].size()[1]`.
    fn size(&mut self) -> Option<Expression> {
        let mut path = Vec::new();
        while self.eat("[") {
            let (key, rest) = self.rest.split_once(']')?;
            path.push(key.trim_matches('\''));
            self.rest = rest;
        }
        // The items of `*args` are named `args_0` and so on, and those of `**kwargs` by their keys alone.
        let names = [path.join("_"), path.get(1..)?.join("_")].map(|name| name.replace('.', "_"));
        let input = names
            .iter()
            .find_map(|name| self.inputs.iter().position(|input| input.replace('.', "_") == *name))?;
        if !self.eat(".size()[") {
            return Some(Expression::Size(input, None));
        }
        let dimension = self.word().parse().ok().filter(|_| self.eat("]"))?;
        Some(Expression::Size(input, Some(dimension)))
    }

    fn word(&mut self) -> &'a str {
        let rest = self.rest.trim_start();
        let end = rest.find(|one: char| !one.is_ascii_alphanumeric() && one != '_' && one != '.');
        let (word, rest) = rest.split_at(end.unwrap_or(rest.len()));
        self.rest = rest;
        word
    }

    fn eat(&mut self, sign: &str) -> bool {
        self.rest.trim_start().strip_prefix(sign).map(|rest| self.rest = rest).is_some()
    }

    fn count_term(&mut self) -> Option<()> {
        self.terms += 1;
        (self.terms <= MOST_TERMS).then_some(())
    }
}

#[cfg(test)]
mod tests {
    use epochflow_core::fuzz::fuzz;

    use super::*;

    fn holds(code: &str, shape: [i64; 2]) -> Option<bool> {
        let code = code.replace("rows", "L['d']['x'].size()[0]").replace("length", "L['d']['x'].size()[1]");
        Some(Guard::parse(&code, &["other", "d.x"])?.holds(&|input, dimension| {
            assert!(input <= 1);
            shape.get(dimension?).copied()
        }))
    }

    #[test]
    fn guards_have_the_values_that_python_gives() {
        for code in [
            "(rows % 3) == 0",
            "min(4*length, 8*length, 99) == (4*length)",
            "2 <= rows and rows <= 6 or length == 0",
            "not length + 1 == 2*rows",
            "(-7) // 2 == -4 and (-7) % 2 == 1 and 7 % (-2) == -1",
            "-2**2 == -4 and 2**-1 == 0.5 and 1 + 2*3 - 4/8 == 6.5",
            "math.ceil(torch.sym_float(length) / 2.0) == 4 and math.trunc(-3.5) == -3",
        ] {
            assert_eq!(holds(code, [6, 7]), Some(true), "{code}");
        }
        assert_eq!(holds("(rows % 3) == 0", [4, 7]), Some(false));
        assert_eq!(holds("rows // 0 == 0", [4, 7]), Some(false));
        for code in
            ["1 < rows < 3", "L['y'].size()[0] == 1", "unknown(rows) == 1", "rows ==", &"(".repeat(9999)]
        {
            assert_eq!(holds(code, [6, 7]), None, "{code}");
        }
    }

    #[test]
    fn a_size_of_one_passes_only_the_guards_that_larger_sizes_do() {
        assert_eq!(holds("rows*length > length", [1, 7]), Some(true));
        assert_eq!(holds("rows % 2 == 0", [1, 7]), Some(false));
        assert_eq!(holds("rows == length", [1, 2]), Some(false));
    }

    #[test]
    fn fuzz_guards() {
        let valid = b"min(4*length, -8**2 // rows) <= math.trunc(2.5) and not (rows % 3) == 0";
        fuzz("a guard", valid, |code| holds(&String::from_utf8_lossy(code), [6, 7]).is_some());
    }
}
