//! One archive's graph, with where its inputs come from and where its outputs go.

use std::hash::Hasher;
use std::io::{Read, Seek};
use std::path::{Path, PathBuf};

use tch::{Device, Tensor};
use twox_hash::XxHash3_64;

use super::archive::{Archive, Store, StoredTensor};
use super::graph::Graph;
use super::schema::{Argument, ExportedProgram, InputSpec, OutputSpec, damaged};
use super::signature::Signature;
use crate::device::{FixedModes, bytes_of, tensor_from_bytes};
use crate::{Error, Result};

/// What `run_decompositions` makes of a BatchNorm that trains.
const DECOMPOSED_BATCH_NORM: [&str; 3] = [
    "aten::_native_batch_norm_legit_functional",
    "aten::_batch_norm_with_update_functional",
    "aten::native_batch_norm",
];

pub(super) struct Program {
    pub(super) path: PathBuf,
    pub(super) graph: Graph,
    pub(super) signature: Signature,
    pub(super) inputs: Vec<Input>,
    pub(super) outputs: Vec<Output>,
    pub(super) fixed_modes: FixedModes,
    /// A hash of the graph and its constants.
    pub(super) fingerprint: u64,
}

pub(super) enum Input {
    /// A parameter or a buffer of the module's `state_dict`.
    State {
        name: String,
        stored: StoredTensor,
        is_parameter: bool,
    },
    /// A constant, or a buffer that is not persistent.
    Constant {
        name: String,
        stored: StoredTensor,
        bytes: Vec<u8>,
    },
    User,
    /// An argument whose value at the export has become part of the graph.
    Specialised,
}

pub(super) enum Output {
    User,
    /// The new value of the input with this index.
    Mutation(usize),
}

impl Program {
    pub(super) fn read(path: &Path, archive: &mut Archive<impl Read + Seek>) -> Result<Self> {
        let json = archive.graph()?;
        let exported = ExportedProgram::parse(&json)?;
        let module = &exported.graph_module;
        let mut graph = Graph::new(&module.graph)?;
        let inputs = read_inputs(&module.signature.input_specs, archive)?;
        let outputs = module.signature.output_specs.iter().map(|spec| output(spec, &exported));
        let outputs = outputs.collect::<Result<Vec<_>>>()?;
        let signature = Signature::new(&exported)?;
        let returned = outputs.iter().filter(|output| matches!(output, Output::User)).count();
        if inputs.len() != graph.inputs.len()
            || outputs.len() != graph.outputs.len()
            || returned != signature.outputs.len()
        {
            return Err(damaged("its signature does not fit its graph"));
        }

        // The JSON itself has the paths of the Python files, which differ between hosts that export the same model.
        let mut hasher = XxHash3_64::new();
        for node in graph.all_nodes() {
            hasher.write(format!("{} {:?}", node.title, node.arguments).as_bytes());
        }
        for input in &inputs {
            if let Input::Constant { bytes, .. } = input {
                hasher.write(bytes);
            }
        }
        let fixed_modes = graph.fixed_modes();
        graph.fuse_activations();
        Ok(Self {
            path: path.to_owned(),
            graph,
            signature,
            inputs,
            outputs,
            fixed_modes,
            fingerprint: hasher.finish(),
        })
    }

    /// Returns a tensor for each input that is a constant.
    pub(super) fn constants(&self, device: Device) -> Result<Vec<Option<Tensor>>> {
        let tensor = |input: &Input| match input {
            Input::Constant { stored, bytes, .. } => {
                Ok(Some(tensor_from_bytes(bytes, &stored.shape, stored.kind)?.f_to_device(device)?))
            }
            _ => Ok(None),
        };
        self.inputs.iter().map(tensor).collect()
    }

    pub(super) fn warnings(&self) -> Vec<String> {
        let path = &self.path;
        let is_decomposed = |name: &str| DECOMPOSED_BATCH_NORM.contains(&name);
        let decomposed = self.graph.all_nodes().iter().any(|node| node.operator_name().is_some_and(is_decomposed)).then(|| {
            format!("{path:?} has a decomposed BatchNorm, which normalises each micro-batch by itself; export it without run_decompositions")
        });
        let unchecked = self.signature.unchecked_guards.iter().map(|code| {
            format!("{path:?} is right only for inputs with {code}, which is not checked; make sure that yours are such")
        });
        decomposed.into_iter().chain(unchecked).collect()
    }
}

fn read_inputs(specs: &[InputSpec], archive: &mut Archive<impl Read + Seek>) -> Result<Vec<Input>> {
    let weights = archive.payloads(Store::Weights)?;
    let constants = archive.payloads(Store::Constants)?;
    let state = |name: &String, is_parameter| {
        Ok(Input::State {
            name: name.clone(),
            stored: Store::Weights.stored_tensor(&weights, name)?,
            is_parameter,
        })
    };
    let input = |spec: &InputSpec| match spec {
        InputSpec::UserInput { .. } => Ok(Input::User),
        InputSpec::ConstantInput(_) => Ok(Input::Specialised),
        InputSpec::Parameter { parameter_name } => state(parameter_name, true),
        InputSpec::Buffer { buffer_name, persistent: true } => state(buffer_name, false),
        InputSpec::Buffer { buffer_name: name, .. }
        | InputSpec::TensorConstant { tensor_constant_name: name } => {
            let stored = Store::Constants.stored_tensor(&constants, name)?;
            Ok(Input::Constant { name: name.clone(), bytes: bytes_of(&archive.tensor(&stored)?)?, stored })
        }
        InputSpec::CustomObj { custom_obj_name: name } => {
            Err(Error::data(format!("{name:?} is a pickled object; export a model that holds only tensors")))
        }
        InputSpec::Token(_) => {
            Err(Error::data("it has side effects, such as printing; export a model without them"))
        }
    };
    specs.iter().map(input).collect()
}

fn output(spec: &OutputSpec, program: &ExportedProgram) -> Result<Output> {
    let is_target = |input: &InputSpec| match (spec, input) {
        (OutputSpec::BufferMutation { buffer_name }, InputSpec::Buffer { buffer_name: name, .. }) => {
            buffer_name == name
        }
        (
            OutputSpec::UserInputMutation { user_input_name },
            InputSpec::UserInput { arg: Argument::Tensor(value) },
        ) => *user_input_name == value.name,
        _ => false,
    };
    match spec {
        OutputSpec::UserOutput(_) => Ok(Output::User),
        OutputSpec::ParameterMutation { parameter_name } => Err(Error::data(format!(
            "it changes the parameter {parameter_name:?}, which replicas share; make that a buffer"
        ))),
        OutputSpec::Token(_) => {
            Err(Error::data("it has a backward pass or side effects; export the forward pass alone"))
        }
        OutputSpec::BufferMutation { .. } | OutputSpec::UserInputMutation { .. } => {
            let input = program.graph_module.signature.input_specs.iter().position(is_target);
            input.map(Output::Mutation).ok_or_else(|| damaged("it changes a tensor that it does not have"))
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::{Cursor, Write};

    use epochflow_core::fuzz::fuzz;
    use zip::write::SimpleFileOptions;
    use zip::{CompressionMethod, ZipArchive, ZipWriter};

    use super::*;

    const FIXTURE: &[u8] = include_bytes!("../../../../tests/fixtures/exported.pt2");

    fn is_read(archive: &[u8]) -> bool {
        let read = Archive::new(Cursor::new(archive)).and_then(|mut archive| {
            Program::read(Path::new("fixture"), &mut archive)?.inputs.iter().try_for_each(|input| match input
            {
                Input::State { stored, .. } => archive.tensor(stored).map(drop),
                _ => Ok(()),
            })
        });
        read.is_ok()
    }

    /// A mutation of the whole file seldom gets past its checksums, so the JSON within is mutated too.
    #[test]
    fn fuzz_exported_programs() {
        fuzz("an exported program", FIXTURE, is_read);
        let mut zip = ZipArchive::new(Cursor::new(FIXTURE)).unwrap();
        let entry = |at| {
            let mut entry = zip.by_index(at).unwrap();
            let mut bytes = Vec::new();
            entry.read_to_end(&mut bytes).unwrap();
            (entry.name().unwrap().to_string(), bytes)
        };
        let entries: Vec<_> = (0..ZipArchive::new(Cursor::new(FIXTURE)).unwrap().len()).map(entry).collect();
        for (mutated, valid) in entries.iter().filter(|(name, _)| name.ends_with(".json")) {
            fuzz(mutated, valid, |content| {
                let mut writer = ZipWriter::new(Cursor::new(Vec::new()));
                for (name, bytes) in &entries {
                    writer
                        .start_file(
                            name,
                            SimpleFileOptions::default().compression_method(CompressionMethod::Stored),
                        )
                        .unwrap();
                    writer.write_all(if name == mutated { content } else { bytes }).unwrap();
                }
                is_read(writer.finish().unwrap().get_ref())
            });
        }
    }
}
