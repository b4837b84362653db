//! The flags of `epochflow launch`.

use std::ffi::OsString;
use std::path::PathBuf;

use clap::{ArgAction, Args};

use super::ssh::Ssh;

#[derive(Args)]
#[command(disable_help_flag = true)]
pub(in crate::cli) struct Arguments {
    /// The processes to start, or with --min-processes the most [default: all that the hostfile has]
    #[arg(short = 'n', long, value_name = "N", required_unless_present = "hostfile")]
    pub(super) processes: Option<usize>,

    /// A line for each host, as [user@]host[:port] [slots=N]; by default all run here
    #[arg(short = 'h', long, value_name = "FILE")]
    pub(super) hostfile: Option<PathBuf>,

    /// Start again from the last checkpoint after up to so many failures
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub(super) max_restarts: u64,

    /// Go on with as few as this, and follow the hostfile as it changes
    #[arg(long, value_name = "N")]
    pub(super) min_processes: Option<usize>,

    /// How long to wait for enough hosts, for a sign of life, and for the last process to end
    /// [default: 60, the program's own --timeout, and an hour]
    #[arg(long, value_name = "SECONDS")]
    pub(super) timeout: Option<u32>,

    /// A variable to pass on to the hosts, as NAME or NAME=VALUE. May be repeated
    #[arg(short = 'x', long, value_name = "NAME")]
    pub(super) env: Vec<String>,

    /// What runs a command on a host, given the host and the command
    #[arg(long, value_name = "COMMAND", default_value_t = Ssh::usual())]
    pub(super) ssh: String,

    /// Print help
    #[arg(long, action = ArgAction::Help)]
    help: Option<bool>,

    /// The program and its arguments. Every host must have it and this directory at the same paths
    #[arg(last = true, required = true, value_name = "PROGRAM")]
    pub(super) program: Vec<OsString>,
}
