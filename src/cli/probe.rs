//! Tries libtorch or CUDA as a training program would, for `epochflow doctor` and `epochflow import`.
//!
//! Each finding is a line `subject: text`, and the first failure is the error.

use std::path::PathBuf;

use clap::Subcommand;
use tch::{Device, Kind, Tensor};

use super::output::say;
use crate::data::Tokenizer;
use crate::device::{Nccl, count_gpus, driver_version, loaded_library, use_device};
use crate::nn::check_exported;
use crate::{Error, Result};

#[derive(clap::Args)]
pub(super) struct Arguments {
    #[command(subcommand)]
    subject: Subject,
}

#[derive(Subcommand)]
enum Subject {
    /// Prints only the file of libtorch that was loaded
    Cpu,
    Cuda {
        /// The major version of CUDA that libtorch was built for
        needed: Option<i32>,
    },
    /// Prints only warnings about a folder of exported graphs
    Exported { folder: PathBuf },
    /// Prints nothing
    Tokenizer { file: PathBuf },
}

impl Arguments {
    pub(super) fn run(self) -> Result<()> {
        match self.subject {
            Subject::Cpu => {
                if let Some(file) = loaded_library("libtorch_cpu.so") {
                    say(file.display());
                }
                multiply(Device::Cpu)
            }
            Subject::Cuda { needed } => try_cuda(needed),
            Subject::Exported { folder } => {
                check_exported(&folder).map(|warnings| warnings.into_iter().for_each(say))
            }
            Subject::Tokenizer { file } => Tokenizer::load(file).map(drop),
        }
    }
}

fn try_cuda(needed: Option<i32>) -> Result<()> {
    let (major, minor) = driver_version()?;
    if let Some(needed) = needed.filter(|&needed| major < needed) {
        return Err(Error::settings(format!(
            "NVIDIA's driver is for CUDA {major}.{minor}, and this libtorch needs {needed}; \
             update the driver, or install the torch wheel for CUDA {major}"
        )));
    }
    say(format!("driver: for CUDA {major}.{minor}"));
    for gpu in 0..count_gpus()? {
        use_device(Device::Cuda(gpu)).and_then(|()| multiply(Device::Cuda(gpu))).map_err(|cause| {
            let cause = cause.to_string().lines().next().unwrap_or_default().to_owned();
            Error::settings(format!(
                "GPU {gpu} cannot multiply ({cause}); check with nvidia-smi that it has free memory, \
                 and that this torch wheel is built for so old or so new a GPU"
            ))
        })?;
        say(format!("GPU {gpu}: multiplies matrices"));
    }
    use_device(Device::Cuda(0))?;
    // libtorch compiles the kernel of `prod` when it is first used.
    let product = Tensor::f_full([3], 2.0, (Kind::Float, Device::Cuda(0))).and_then(|twos| twos.f_prod(None));
    let product = product.map_err(|cause| {
        let cause = Error::from(cause).to_string();
        let cause = cause.lines().find(|line| line.contains("error")).unwrap_or_default();
        Error::settings(format!("NVRTC cannot compile ({cause}); reinstall torch with its dependencies"))
    })?;
    expect_sum(&product, 8.0)?;
    say("NVRTC: compiles a kernel");
    let nccl = Nccl::join(&Nccl::unique_id()?, 0, 1, 0)?;
    let ones = [Tensor::f_ones([4], (Kind::Float, Device::Cuda(0)))?];
    Nccl::all_reduce(&[(&nccl, &ones)]).and_then(|()| nccl.finish())?;
    expect_sum(&ones[0], 4.0)?;
    say("NCCL: sums on one GPU");
    Ok(())
}

fn multiply(device: Device) -> Result<()> {
    let ones = Tensor::f_ones([8, 8], (Kind::Float, device))?;
    expect_sum(&ones.f_mm(&ones)?, 512.0)
}

fn expect_sum(tensor: &Tensor, expected: f64) -> Result<()> {
    match tensor.f_sum(None)?.f_double_value(&[])? {
        found if found == expected => Ok(()),
        found => Err(Error::settings(format!("a sum came to {found}, not {expected}; reinstall torch"))),
    }
}
