//! The JSON of an exported program, as `torch/_export/serde/schema.py` defines it. Unused fields are left out.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde::de::IgnoredAny;
use tch::Kind;

use crate::device::LIBTORCH_VERSION;
use crate::{Error, Result};

/// A change of the schema's major version breaks its readers.
const MAJOR_VERSION: u64 = 8;

#[derive(Deserialize)]
pub(super) struct ExportedProgram {
    pub(super) graph_module: GraphModule,
    pub(super) range_constraints: BTreeMap<String, Range>,
    /// Conditions on the inputs' sizes, as Python expressions.
    #[serde(default)]
    pub(super) guards_code: Vec<String>,
}

impl ExportedProgram {
    pub(super) fn parse(json: &[u8]) -> Result<Self> {
        #[derive(Deserialize)]
        struct Head {
            schema_version: Version,
        }
        #[derive(Deserialize)]
        struct Version {
            major: u64,
            minor: u64,
        }
        let Head { schema_version: Version { major, minor } } = from_json(json)?;
        if major != MAJOR_VERSION {
            return Err(Error::data(format!(
                "it has version {major}.{minor} of torch.export's schema, and only {MAJOR_VERSION} can be read; \
                 export it with torch {LIBTORCH_VERSION}"
            )));
        }
        from_json(json)
    }
}

pub(super) fn from_json<'a, T: Deserialize<'a>>(json: &'a [u8]) -> Result<T> {
    serde_json::from_slice(json).map_err(damaged)
}

pub(super) fn damaged(cause: impl std::fmt::Display) -> Error {
    Error::data(format!(
        "it is not a whole exported program ({cause}); save it again with torch.export.save of torch {LIBTORCH_VERSION}"
    ))
}

#[derive(Clone, Copy, Default, Deserialize)]
pub(super) struct Range {
    pub(super) min_val: Option<f64>,
    pub(super) max_val: Option<f64>,
}

#[derive(Deserialize)]
pub(super) struct GraphModule {
    pub(super) graph: Graph,
    pub(super) signature: Signature,
    /// The first entry is that of the whole module.
    pub(super) module_call_graph: Vec<ModuleCall>,
}

#[derive(Deserialize)]
pub(super) struct Graph {
    pub(super) inputs: Vec<Argument>,
    pub(super) outputs: Vec<Argument>,
    pub(super) nodes: Vec<Node>,
    pub(super) tensor_values: BTreeMap<String, TensorMeta>,
}

#[derive(Deserialize)]
pub(super) struct Node {
    pub(super) target: String,
    pub(super) inputs: Vec<NamedArgument>,
    pub(super) outputs: Vec<Argument>,
    pub(super) name: Option<String>,
}

#[derive(Deserialize)]
pub(super) struct NamedArgument {
    pub(super) name: String,
    pub(super) arg: Argument,
}

/// Every union of the schema whose members are values has some of these members, so this stands for all of them.
#[derive(Deserialize)]
pub(super) enum Argument {
    #[serde(rename = "as_none")]
    None(IgnoredAny),
    #[serde(rename = "as_tensor")]
    Tensor(Named),
    #[serde(rename = "as_tensors")]
    Tensors(Vec<Named>),
    #[serde(rename = "as_name")]
    Name(String),
    #[serde(rename = "as_int")]
    Int(i64),
    #[serde(rename = "as_ints")]
    Ints(Vec<i64>),
    #[serde(rename = "as_float")]
    Float(Float),
    #[serde(rename = "as_floats")]
    Floats(Vec<Float>),
    #[serde(rename = "as_bool")]
    Bool(bool),
    #[serde(rename = "as_bools")]
    Bools(Vec<bool>),
    #[serde(rename = "as_string")]
    Text(String),
    #[serde(rename = "as_strings")]
    Texts(Vec<String>),
    #[serde(
        rename = "as_sym_int",
        alias = "as_sym_float",
        alias = "as_sym_bool",
        alias = "as_optional_tensor"
    )]
    Union(Box<Argument>),
    #[serde(
        rename = "as_sym_ints",
        alias = "as_sym_floats",
        alias = "as_sym_bools",
        alias = "as_optional_tensors"
    )]
    Unions(Vec<Argument>),
    #[serde(rename = "as_scalar_type")]
    ScalarType(ScalarType),
    #[serde(rename = "as_memory_format")]
    MemoryFormat(i64),
    #[serde(rename = "as_layout")]
    Layout(i64),
    #[serde(rename = "as_device")]
    Device(IgnoredAny),
    #[serde(rename = "as_graph")]
    Graph { graph: Box<Graph> },
    #[serde(
        rename = "as_complex",
        alias = "as_custom_obj",
        alias = "as_operator",
        alias = "as_nested_tensors",
        alias = "as_int_lists",
        alias = "as_string_to_argument"
    )]
    Unsupported(IgnoredAny),
}

#[derive(Deserialize)]
pub(super) struct Named {
    pub(super) name: String,
}

#[derive(Deserialize)]
#[serde(untagged)]
pub(super) enum Float {
    Finite(f64),
    /// It is `Infinity`, `-Infinity` or `NaN`.
    Word(String),
}

impl Float {
    pub(super) fn value(&self) -> Result<f64> {
        match self {
            Self::Finite(value) => Ok(*value),
            Self::Word(word) => word.parse().map_err(damaged),
        }
    }
}

/// A type of number, in the schema's own numbering.
#[derive(Clone, Copy, PartialEq, Deserialize)]
pub(super) struct ScalarType(u32);

/// Each type, with its number in the schema and in c10.
const SCALAR_TYPES: [(Kind, u32, i64); 12] = [
    (Kind::Uint8, 1, 0),
    (Kind::Int8, 2, 1),
    (Kind::Int16, 3, 2),
    (Kind::Int, 4, 3),
    (Kind::Int64, 5, 4),
    (Kind::Half, 6, 5),
    (Kind::Float, 7, 6),
    (Kind::Double, 8, 7),
    (Kind::ComplexFloat, 10, 9),
    (Kind::ComplexDouble, 11, 10),
    (Kind::Bool, 12, 11),
    (Kind::BFloat16, 13, 15),
];

impl ScalarType {
    pub(super) fn kind(self) -> Result<Kind> {
        self.entry().map(|entry| entry.0)
    }

    pub(super) fn in_c10(self) -> Result<i64> {
        self.entry().map(|entry| entry.2)
    }

    fn entry(self) -> Result<(Kind, u32, i64)> {
        SCALAR_TYPES.into_iter().find(|entry| entry.1 == self.0).ok_or_else(|| {
            Error::data(format!(
                "it uses type {} of torch.export's schema, which cannot be run; export it in float32",
                self.0
            ))
        })
    }
}

/// The schema's number for the layout of ordinary tensors.
pub(super) const STRIDED: i64 = 7;

#[derive(Clone, PartialEq, Deserialize)]
pub(super) struct TensorMeta {
    pub(super) dtype: ScalarType,
    pub(super) sizes: Vec<Size>,
    pub(super) strides: Vec<Size>,
    pub(super) storage_offset: Size,
    pub(super) requires_grad: bool,
    pub(super) layout: i64,
}

#[derive(Clone, PartialEq, Deserialize)]
pub(super) enum Size {
    #[serde(rename = "as_int")]
    Fixed(i64),
    /// The text is SymPy's `srepr` of an expression.
    #[serde(rename = "as_expr")]
    Dynamic { expr_str: String },
}

#[derive(Deserialize)]
pub(super) struct Signature {
    pub(super) input_specs: Vec<InputSpec>,
    pub(super) output_specs: Vec<OutputSpec>,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum InputSpec {
    UserInput { arg: Argument },
    ConstantInput(IgnoredAny),
    Parameter { parameter_name: String },
    Buffer { buffer_name: String, persistent: bool },
    TensorConstant { tensor_constant_name: String },
    CustomObj { custom_obj_name: String },
    Token(IgnoredAny),
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum OutputSpec {
    #[serde(alias = "loss_output")]
    UserOutput(IgnoredAny),
    BufferMutation {
        buffer_name: String,
    },
    UserInputMutation {
        user_input_name: String,
    },
    ParameterMutation {
        parameter_name: String,
    },
    #[serde(alias = "gradient_to_parameter", alias = "gradient_to_user_input")]
    Token(IgnoredAny),
}

#[derive(Deserialize)]
pub(super) struct ModuleCall {
    pub(super) signature: Option<CallSignature>,
}

/// Each spec is JSON of its own: a version and a [`TreeSpec`].
#[derive(Deserialize)]
pub(super) struct CallSignature {
    pub(super) in_spec: String,
    pub(super) out_spec: String,
    pub(super) forward_arg_names: Option<Vec<String>>,
}

/// How flat values nest in tuples, lists and dictionaries.
#[derive(Deserialize)]
pub(super) struct TreeSpec {
    /// A leaf has no type.
    #[serde(rename = "type")]
    pub(super) container: Option<String>,
    /// A dictionary has its keys here, as JSON.
    pub(super) context: serde_json::Value,
    pub(super) children_spec: Vec<TreeSpec>,
}

/// Where an archive keeps its weights, or its constants.
#[derive(Deserialize)]
pub(super) struct Payloads {
    pub(super) config: BTreeMap<String, Payload>,
}

#[derive(Clone, PartialEq, Deserialize)]
pub(super) struct Payload {
    pub(super) path_name: String,
    pub(super) use_pickle: bool,
    pub(super) tensor_meta: Option<TensorMeta>,
}
