//! A graph whose operators have been found, and whose values have numbers in place of names.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use tch::Kind;

use super::kernels::{self, Kernel};
use super::layouts::{Call, may_change_layouts};
use super::schema::{self, STRIDED, damaged};
use super::symbolic::Function;
use crate::device::{Activation, FixedModes, LIBTORCH_VERSION, Operator};
use crate::{Error, Result};

/// It checks the types and the device that a tensor had at the export, which autocast and CUDA rightly change.
const METADATA_CHECK: &str = "torch.ops.aten._assert_tensor_metadata.default";

pub(super) struct Graph {
    pub(super) inputs: Vec<Argument>,
    pub(super) nodes: Vec<Node>,
    pub(super) outputs: Vec<Argument>,
    /// The number of values.
    pub(super) slots: usize,
}

pub(super) struct Node {
    /// Its name and its operator, for errors.
    pub(super) title: String,
    pub(super) target: Target,
    /// An ATen operator has one for each formal, and `None` takes the default.
    pub(super) arguments: Vec<Option<Argument>>,
    pub(super) outputs: Vec<Argument>,
    /// The values that no later node reads.
    pub(super) last_uses: Vec<usize>,
}

pub(super) enum Target {
    Aten {
        name: String,
        operator: Operator,
        kernel: Option<Kernel>,
        /// A linear layer may end with the activation that was the next node.
        activation: Option<Activation>,
    },
    Symbolic(Function),
    /// A block under `no_grad` or `enable_grad`.
    GradMode {
        is_enabled: bool,
        body: Graph,
    },
    /// A block under `autocast`, which `Float` turns off.
    Autocast {
        kind: Kind,
        body: Graph,
    },
    /// `torch.cond`. The first argument is the condition.
    Cond {
        branches: [Graph; 2],
    },
}

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Argument {
    Slot(usize),
    List(Vec<Argument>),
    None,
    Int(i64),
    Float(f64),
    Bool(bool),
    Text(Arc<str>),
    /// The device that the model runs on, whichever it was exported on.
    Device,
}

impl Argument {
    pub(super) fn slots(&self) -> Vec<usize> {
        match self {
            Self::Slot(slot) => vec![*slot],
            Self::List(items) => items.iter().flat_map(Self::slots).collect(),
            _ => Vec::new(),
        }
    }
}

impl Node {
    /// Returns the name of its ATen operator without the overload, such as `aten::linear`.
    pub(super) fn operator_name(&self) -> Option<&str> {
        if let Target::Aten { name, .. } = &self.target { Some(name) } else { None }
    }

    fn call(&self) -> Option<Call<'_>> {
        Some(Call {
            name: self.operator_name()?,
            first: self.arguments.iter().take(1).flatten().flat_map(Argument::slots).collect(),
            results: self.outputs.iter().flat_map(Argument::slots).collect(),
        })
    }

    fn argument(&self, name: &str) -> Option<&Argument> {
        let Target::Aten { operator, .. } = &self.target else { return None };
        self.arguments[operator.formals().iter().position(|formal| formal.name == name)?].as_ref()
    }
}

impl Graph {
    /// Fails with the names of all operators that cannot be run.
    pub(super) fn new(graph: &schema::Graph) -> Result<Self> {
        let mut unknown = BTreeSet::new();
        let compiled = Compiler { slots: HashMap::new(), unknown: &mut unknown }.graph(graph);
        if !unknown.is_empty() {
            return Err(Error::data(format!(
                "it calls {}, which cannot be run here; export a model that uses only the ATen operators of torch {LIBTORCH_VERSION}",
                Vec::from_iter(unknown).join(", ")
            )));
        }
        let mut compiled = compiled?;
        let nodes = compiled.all_nodes();
        let calls: Vec<_> = nodes.iter().filter_map(|node| node.call()).collect();
        let may_change_layouts = may_change_layouts(&calls, nodes.len() > compiled.nodes.len());
        compiled.find_kernels(may_change_layouts);
        Ok(compiled)
    }

    fn find_kernels(&mut self, may_change_layouts: bool) {
        for node in &mut self.nodes {
            match &mut node.target {
                Target::Aten { name, kernel, .. } => *kernel = kernels::find(name, may_change_layouts),
                Target::GradMode { body, .. } | Target::Autocast { body, .. } => {
                    body.find_kernels(may_change_layouts)
                }
                Target::Cond { branches } => {
                    branches.iter_mut().for_each(|body| body.find_kernels(may_change_layouts))
                }
                Target::Symbolic(_) => {}
            }
        }
    }

    /// Returns its nodes, and those of the blocks within it.
    pub(super) fn all_nodes(&self) -> Vec<&Node> {
        let mut all = Vec::new();
        for node in &self.nodes {
            all.push(node);
            match &node.target {
                Target::GradMode { body, .. } | Target::Autocast { body, .. } => all.extend(body.all_nodes()),
                Target::Cond { branches } => all.extend(branches.iter().flat_map(Self::all_nodes)),
                Target::Aten { .. } | Target::Symbolic(_) => {}
            }
        }
        all
    }

    pub(super) fn fixed_modes(&self) -> FixedModes {
        let mut modes = FixedModes::default();
        for node in self.all_nodes() {
            let is_above_zero =
                |name| matches!(node.argument(name), Some(Argument::Float(rate)) if *rate > 0.0);
            let mode = if is_above_zero("p") || is_above_zero("dropout") {
                node.argument("train")
            } else if node.operator_name() == Some("aten::batch_norm") {
                node.argument("training").filter(|_| node.argument("running_mean") != Some(&Argument::None))
            } else {
                None
            };
            modes.training |= mode == Some(&Argument::Bool(true)) || is_above_zero("dropout_p");
            modes.evaluation |= mode == Some(&Argument::Bool(false));
        }
        modes
    }
}

struct Compiler<'a> {
    slots: HashMap<String, usize>,
    unknown: &'a mut BTreeSet<String>,
}

impl Compiler<'_> {
    fn graph(mut self, graph: &schema::Graph) -> Result<Graph> {
        let inputs = self.define(&graph.inputs)?;
        let mut nodes = Vec::new();
        for node in graph.nodes.iter().filter(|node| node.target != METADATA_CHECK) {
            let title = format!("node {:?} ({})", node.name.as_deref().unwrap_or_default(), node.target);
            let call = self.call(node).map_err(|error| error.within(&title))?;
            let outputs = self.define(&node.outputs)?;
            match call {
                Some((target, arguments)) => {
                    nodes.push(Node { title, target, arguments, outputs, last_uses: Vec::new() })
                }
                None => drop(self.unknown.insert(format!("{:?}", node.target))),
            }
        }
        let outputs =
            graph.outputs.iter().map(|one| self.argument(one, false)).collect::<Result<Vec<_>>>()?;
        let mut is_read_later: BTreeSet<_> = outputs.iter().flat_map(Argument::slots).collect();
        for node in nodes.iter_mut().rev() {
            let touched = node.arguments.iter().flatten().chain(&node.outputs).flat_map(Argument::slots);
            node.last_uses = touched.filter(|&slot| is_read_later.insert(slot)).collect();
        }
        Ok(Graph { inputs, nodes, outputs, slots: self.slots.len() })
    }

    /// Returns `None` if the target is unknown.
    fn call(&mut self, node: &schema::Node) -> Result<Option<(Target, Vec<Option<Argument>>)>> {
        let given: Vec<_> = node.inputs.iter().map(|input| &input.arg).collect();
        let (target, operands) = match node.target.strip_prefix("torch.ops.") {
            None => (Function::find(&node.target).map(Target::Symbolic), given),
            Some(name) => match name.strip_prefix("higher_order.") {
                Some(name) => self.block(name, &given)?,
                None => {
                    return find_operator(name)
                        .map(|(name, operator)| self.bind(name, operator, node))
                        .transpose();
                }
            },
        };
        let Some(target) = target else { return Ok(None) };
        let arguments = operands.into_iter().map(|one| self.argument(one, false).map(Some));
        Ok(Some((target, arguments.collect::<Result<_>>()?)))
    }

    fn bind(
        &mut self,
        name: String,
        operator: Operator,
        node: &schema::Node,
    ) -> Result<(Target, Vec<Option<Argument>>)> {
        let formals = operator.formals();
        let mut arguments = vec![None; formals.len()];
        for input in &node.inputs {
            let at = formals.iter().position(|formal| formal.name == input.name);
            let at = at.ok_or_else(|| damaged(format!("the operator takes no {:?}", input.name)))?;
            arguments[at] = Some(self.argument(&input.arg, false)?);
        }
        if let Some((formal, _)) =
            formals.iter().zip(&arguments).find(|(formal, given)| !formal.has_default && given.is_none())
        {
            return Err(damaged(format!("it lacks the argument {:?}", formal.name)));
        }
        Ok((Target::Aten { name, operator, kernel: None, activation: None }, arguments))
    }

    /// Returns a higher-order operator, and the arguments that remain for when it runs.
    fn block<'a>(
        &mut self,
        name: &str,
        given: &[&'a schema::Argument],
    ) -> Result<(Option<Target>, Vec<&'a schema::Argument>)> {
        use schema::Argument::{Bool, Graph, ScalarType};
        let mut compile = |graph| Compiler { slots: HashMap::new(), unknown: self.unknown }.graph(graph);
        Ok(match (name, given) {
            ("wrap_with_set_grad_enabled", [Bool(is_enabled), Graph { graph }, operands @ ..]) => {
                (Some(Target::GradMode { is_enabled: *is_enabled, body: compile(graph)? }), operands.to_vec())
            }
            ("wrap_with_autocast", [_, kind, Bool(is_enabled), _, Graph { graph }, operands @ ..]) => {
                let kind = match kind {
                    _ if !is_enabled => Kind::Float,
                    ScalarType(kind) => kind.kind()?,
                    _ => Kind::BFloat16,
                };
                (Some(Target::Autocast { kind, body: compile(graph)? }), operands.to_vec())
            }
            ("cond", [condition, Graph { graph: then }, Graph { graph: otherwise }, operands]) => (
                Some(Target::Cond { branches: [compile(then)?, compile(otherwise)?] }),
                vec![condition, operands],
            ),
            _ => (None, Vec::new()),
        })
    }

    fn define(&mut self, values: &[schema::Argument]) -> Result<Vec<Argument>> {
        values.iter().map(|one| self.argument(one, true)).collect()
    }

    /// With `defines`, the names in it are new.
    fn argument(&mut self, argument: &schema::Argument, defines: bool) -> Result<Argument> {
        use schema::Argument as Given;
        let unsupported = |what: &str| {
            Error::data(format!("it has {what}, which cannot be run here; export a model without it"))
        };
        Ok(match argument {
            Given::None(_) => Argument::None,
            Given::Tensor(schema::Named { name }) | Given::Name(name) => self.slot(name, defines)?,
            Given::Tensors(all) => {
                Argument::List(all.iter().map(|one| self.slot(&one.name, defines)).collect::<Result<_>>()?)
            }
            Given::Union(inner) => self.argument(inner, defines)?,
            Given::Unions(all) => {
                Argument::List(all.iter().map(|one| self.argument(one, defines)).collect::<Result<_>>()?)
            }
            Given::Int(number) => Argument::Int(*number),
            Given::Ints(all) => Argument::List(all.iter().copied().map(Argument::Int).collect()),
            Given::Float(number) => Argument::Float(number.value()?),
            Given::Floats(all) => {
                Argument::List(all.iter().map(|one| one.value().map(Argument::Float)).collect::<Result<_>>()?)
            }
            Given::Bool(truth) => Argument::Bool(*truth),
            Given::Bools(all) => Argument::List(all.iter().copied().map(Argument::Bool).collect()),
            Given::Text(text) => Argument::Text(text[..].into()),
            Given::Texts(all) => {
                Argument::List(all.iter().map(|text| Argument::Text(text[..].into())).collect())
            }
            Given::Device(_) => Argument::Device,
            // The schema numbers these otherwise than c10 does.
            Given::ScalarType(kind) => Argument::Int(kind.in_c10()?),
            Given::Layout(STRIDED) => Argument::Int(0),
            Given::Layout(_) => return Err(unsupported("a sparse layout")),
            Given::MemoryFormat(1) => Argument::Int(0),
            Given::MemoryFormat(4) => Argument::Int(1),
            Given::MemoryFormat(channels_last @ (2 | 3)) => Argument::Int(*channels_last),
            Given::MemoryFormat(other) => return Err(damaged(format!("{other} is no memory format"))),
            Given::Graph { .. } | Given::Unsupported(_) => {
                return Err(unsupported("a complex number or an object as an argument"));
            }
        })
    }

    fn slot(&mut self, name: &str, defines: bool) -> Result<Argument> {
        let next = self.slots.len();
        let slot = if defines {
            Some(*self.slots.entry(name.to_owned()).or_insert(next))
        } else {
            self.slots.get(name).copied()
        };
        slot.map(Argument::Slot).ok_or_else(|| damaged(format!("no node makes the value {name:?}")))
    }
}

/// Finds an operator such as `aten.add.Tensor`. Those that reach files, or other processes, count as unknown.
fn find_operator(target: &str) -> Option<(String, Operator)> {
    let [namespace, name, overload] = target.split('.').collect::<Vec<_>>()[..] else { return None };
    if namespace != "aten" || name == "from_file" {
        return None;
    }
    let name = format!("{namespace}::{name}");
    let operator = Operator::find(&name, if overload == "default" { "" } else { overload })?;
    Some((name, operator))
}
