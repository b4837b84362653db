//! Small models that use what the programs do not, for `scripts/gpu.py`.

use std::path::PathBuf;
use std::sync::Arc;

use clap::{Parser, ValueEnum};
use epochflow::arrow::array::{ArrayRef, Int64Array, RecordBatch};
use epochflow::nn::TorchScript;
use epochflow::prelude::*;
use epochflow::tch::Kind;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Case {
    /// Kernels that libtorch compiles at run time, and attention
    Kernels,
    /// A class that is out of range
    BadClass,
    /// Prints a number from libtorch's generator for each micro-batch
    Draws,
    /// The RNN of --module
    Rnn,
    /// The same, kept in eval()
    RnnInEval,
}

#[derive(Parser)]
struct Arguments {
    #[arg(long)]
    case: Case,

    /// A TorchScript module that takes [rows, 4, 8]
    #[arg(long)]
    module: Option<PathBuf>,

    #[command(flatten)]
    flags: Flags,
}

fn model(vars: &Vars, case: Case, module: Option<&PathBuf>) -> Result<impl Model + use<>> {
    let weight = vars.parameter("weight", &[4, 8], Init::Normal(0.3));
    let module = module.map(|file| TorchScript::load(vars / "rnn", file)).transpose()?;
    let module = module.map(|module| if case == Case::RnnInEval { module.always_eval() } else { module });
    Ok(move |batch: &MicroBatch| {
        let input = batch.floats("value", 1)?.sin().unsqueeze(2) * &weight;
        match (case, &module) {
            (Case::BadClass, _) => Loss::cross_entropy(&input.select(1, 0), &(batch.tensor("value")? - 100)),
            (Case::Draws, _) => {
                println!("{}", Tensor::randint(1 << 40, [], (Kind::Int64, batch.device())).int64_value(&[]));
                Loss::per_row(&input)
            }
            (_, Some(module)) => Loss::per_row(&module.forward(&input, batch)?.square()),
            (_, None) => {
                let heads = input.unsqueeze(1).repeat([1, 2, 1, 8]);
                let attended = Tensor::f_scaled_dot_product_attention(
                    &heads,
                    &heads,
                    &heads,
                    None::<Tensor>,
                    0.0,
                    true,
                    None,
                    false,
                )?;
                Loss::per_row(
                    &(attended.to_kind(Kind::Float).square() + 3.0)
                        .f_lgamma()?
                        .f_prod_dim_int(1, false, None)?,
                )
            }
        }
    })
}

fn run(Arguments { case, module, flags }: Arguments) -> Result<()> {
    let rows =
        RecordBatch::try_from_iter([("value", Arc::new(Int64Array::from_iter_values(0..64)) as ArrayRef)])?;
    let pipeline = Pipeline::read(Source::batches([rows])).batch(16);
    pipeline.train(move |vars| model(vars, case, module.as_ref()), Sgd::new(0.01)).run(flags).map(drop)
}

fn main() {
    run(Arguments::parse()).unwrap_or_else(|error| error.exit());
}
