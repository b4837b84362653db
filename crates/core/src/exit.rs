//! Ends the process or the run with an error that cannot be returned.

use std::io::Write;

use crate::Error;

impl Error {
    /// Prints the message and ends the process with [`exit_status`](Self::exit_status).
    pub fn exit(&self) -> ! {
        let _ = writeln!(std::io::stderr(), "error: {self}");
        exit_now(self.exit_status())
    }

    /// Ends the run with this error on every process, from inside a Timely operator. It unwinds as a panic does.
    pub fn raise(self) -> ! {
        std::panic::resume_unwind(Box::new(self))
    }
}

/// Ends the process without running libtorch's destructors, which crash under a running kernel.
pub fn exit_now(status: u8) -> ! {
    let _ = std::io::stdout().flush();
    signal_hook::low_level::exit(status.into())
}
