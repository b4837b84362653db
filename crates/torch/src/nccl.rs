//! The few functions of NCCL that an all-reduce needs, from the library that libtorch brings.
//!
//! Communicators are non-blocking: NCCL waits for peers on threads of its own, and we poll for the
//! outcome. So every call can hold the communicator's lock, and an abort never frees one that is in use.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::ptr::{null, null_mut};
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use epochflow_core::{Error, Result};
use tch::{Device, Kind, Tensor};

use crate::cuda::SideStream;
use crate::libraries::load;

// These numbers are from `nccl.h`.
const FLOAT32: c_int = 7;
const SUM: c_int = 0;
const SUCCESS: c_int = 0;
const IN_PROGRESS: c_int = 7;
const UNDEFINED: c_int = c_int::MIN;

/// A launch ends within this time, so polling starts without sleeping. Later polls are this far apart.
const POLL: Duration = Duration::from_millis(1);

#[repr(C)]
struct UniqueId([u8; 128]);

/// `ncclConfig_t` of NCCL 2.28.9, the version in torch's wheel. Other versions go by `size` and `version`.
#[repr(C)]
struct Config {
    size: usize,
    magic: c_uint,
    version: c_uint,
    blocking: c_int,
    /// The fields from `cgaClusterSize` to `maxCTAs`.
    kernel_options: [c_int; 3],
    net_name: *const c_char,
    split_share: c_int,
    traffic_class: c_int,
    comm_name: *const c_char,
    /// The fields from `collnetEnable` to `nvlinkCentricSched`.
    tuning_options: [c_int; 6],
}

impl Config {
    /// `NCCL_CONFIG_INITIALIZER`, with `blocking` set to 0.
    const NON_BLOCKING: Self = Self {
        size: size_of::<Self>(),
        magic: 0xcafe_beef,
        version: 22809,
        blocking: 0,
        kernel_options: [UNDEFINED; 3],
        net_name: null(),
        split_share: UNDEFINED,
        traffic_class: UNDEFINED,
        comm_name: null(),
        tuning_options: [UNDEFINED; 6],
    };
}

type Comm = *mut c_void;

struct Api {
    unique_id: unsafe extern "C" fn(*mut UniqueId) -> c_int,
    init: unsafe extern "C" fn(*mut Comm, c_int, UniqueId, c_int, *mut Config) -> c_int,
    all_reduce:
        unsafe extern "C" fn(*const c_void, *mut c_void, usize, c_int, c_int, Comm, *mut c_void) -> c_int,
    group_start: unsafe extern "C" fn() -> c_int,
    group_end: unsafe extern "C" fn() -> c_int,
    async_error: unsafe extern "C" fn(Comm, *mut c_int) -> c_int,
    abort: unsafe extern "C" fn(Comm) -> c_int,
    destroy: unsafe extern "C" fn(Comm) -> c_int,
    error_string: unsafe extern "C" fn(c_int) -> *const c_char,
    last_error: unsafe extern "C" fn(Comm) -> *const c_char,
}

impl Api {
    fn get() -> Result<&'static Self> {
        static API: OnceLock<Result<Api, String>> = OnceLock::new();
        API.get_or_init(Self::find).as_ref().map_err(|cause| {
            Error::settings(format!(
                "several GPUs need NCCL ({cause}); install the CUDA wheel of torch, which brings it"
            ))
        })
    }

    fn find() -> Result<Self, String> {
        let library = load("libnccl.so.2")?;
        macro_rules! function {
            ($name:literal) => {
                // SAFETY: each field has the signature that `nccl.h` gives, and the library is never unloaded.
                *unsafe { library.get($name) }.map_err(|cause| cause.to_string())?
            };
        }
        Ok(Self {
            unique_id: function!(b"ncclGetUniqueId"),
            init: function!(b"ncclCommInitRankConfig"),
            all_reduce: function!(b"ncclAllReduce"),
            group_start: function!(b"ncclGroupStart"),
            group_end: function!(b"ncclGroupEnd"),
            async_error: function!(b"ncclCommGetAsyncError"),
            abort: function!(b"ncclCommAbort"),
            destroy: function!(b"ncclCommDestroy"),
            error_string: function!(b"ncclGetErrorString"),
            last_error: function!(b"ncclGetLastError"),
        })
    }

    /// Accepts success, and work that goes on in the background.
    fn check(&self, status: c_int) -> Result<()> {
        if status == SUCCESS || status == IN_PROGRESS {
            return Ok(());
        }
        // SAFETY: both return static C strings, and the second does not read its argument.
        let [text, reason] = unsafe {
            [(self.error_string)(status), (self.last_error)(null_mut())]
                .map(|text| CStr::from_ptr(text).to_string_lossy())
        };
        let reason = if reason.is_empty() { String::new() } else { format!(" ({})", reason.trim_end()) };
        Err(Error::cluster(format!(
            "NCCL failed: {text}{reason}; with NCCL_DEBUG=WARN it says more on standard output"
        )))
    }
}

/// One rank's communicator, which has a stream of its own.
pub struct Nccl {
    api: &'static Api,
    /// The lock is held during every call on the communicator. An abort leaves `None`.
    comm: Mutex<Option<Comm>>,
    device: Device,
    stream: SideStream,
}

// SAFETY: any thread may use a communicator, one at a time, which the lock ensures.
unsafe impl Send for Nccl {}
// SAFETY: as above.
unsafe impl Sync for Nccl {}

impl Nccl {
    /// Makes the id that all ranks pass to [`join`](Self::join). Only one rank calls this.
    pub fn unique_id() -> Result<Vec<u8>> {
        let api = Api::get()?;
        let mut id = UniqueId([0; 128]);
        // SAFETY: the pointer is to a live id.
        api.check(unsafe { (api.unique_id)(&mut id) })?;
        Ok(id.0.to_vec())
    }

    /// Starts to connect to the other ranks. `gpu` must be the calling thread's.
    ///
    /// The first all-reduce waits for the connection, so that [`abort`](Self::abort) can end that wait.
    pub fn join(unique_id: &[u8], rank: usize, ranks: usize, gpu: usize) -> Result<Self> {
        let api = Api::get()?;
        let stream = SideStream::new(gpu)?;
        let id = UniqueId(unique_id.try_into().map_err(Error::cluster)?);
        let mut config = Config::NON_BLOCKING;
        let mut comm = null_mut();
        // SAFETY: both pointers are live. NCCL copies the configuration and sets `comm` before it returns.
        api.check(unsafe { (api.init)(&mut comm, ranks as c_int, id, rank as c_int, &mut config) })?;
        Ok(Self { api, comm: Mutex::new(Some(comm)), device: Device::Cuda(gpu), stream })
    }

    /// Starts to sum each rank's tensors in place. If that fails, it aborts the ranks.
    ///
    /// It takes all ranks of this process, and launches them as one. Otherwise a call on another thread
    /// that waits for one rank's kernel could keep a second rank from launching, and neither would end.
    ///
    /// This relies on the [step protocol](crate#the-step-protocol): the caller must neither use nor drop
    /// the tensors until [`finish`](Self::finish) has returned.
    pub fn all_reduce(ranks: &[(&Self, &[Tensor])]) -> Result<()> {
        let wait_until_ready = || ranks.iter().try_for_each(|(rank, _)| rank.wait_until_ready());
        // The kernels are on their streams only when the communicators are ready again.
        let launched =
            wait_until_ready().and_then(|()| Self::enqueue(ranks)).and_then(|()| wait_until_ready());
        if launched.is_err() {
            // NCCL's threads may still be about to use the tensors, which the caller will now drop.
            for (rank, _) in ranks {
                rank.abort();
            }
        }
        launched
    }

    /// Waits for the sums, or for an abort.
    pub fn finish(&self) -> Result<()> {
        self.stream.wait()?;
        self.lock().ok_or_else(aborted).map(drop)
    }

    /// Returns any error that NCCL has met in the background.
    pub fn poll(&self) -> Result<()> {
        self.state().map_or(Ok(()), |state| self.api.check(state))
    }

    /// Ends the operations that wait for a peer which is gone, and so frees the threads that wait for them.
    pub fn abort(&self) {
        let mut guard = self.lock();
        if let Some(comm) = guard.take() {
            // SAFETY: the communicator is live, the lock keeps other calls out, and none can reach it later.
            unsafe { (self.api.abort)(comm) };
        }
    }

    fn enqueue(ranks: &[(&Self, &[Tensor])]) -> Result<()> {
        let api = Api::get()?;
        let mut guards = Vec::new();
        let mut sums = Vec::new();
        for (rank, tensors) in ranks {
            let is_plain = |tensor: &Tensor| {
                tensor.kind() == Kind::Float && tensor.device() == rank.device && tensor.is_contiguous()
            };
            assert!(tensors.iter().all(is_plain), "NCCL sums contiguous floats on its own GPU");
            rank.stream.follow_main()?;
            let guard = rank.lock();
            let comm = guard.ok_or_else(aborted)?;
            guards.push(guard);
            sums.extend(tensors.iter().map(|tensor| (tensor, comm, rank.stream.handle)));
        }
        // SAFETY: the guards keep the communicators live, and each tensor has as many floats as we say.
        unsafe {
            api.check((api.group_start)())?;
            let queued = sums.into_iter().try_for_each(|(tensor, comm, stream)| {
                let floats = tensor.data_ptr();
                api.check((api.all_reduce)(floats, floats, tensor.numel(), FLOAT32, SUM, comm, stream))
            });
            queued.and(api.check((api.group_end)()))
        }
    }

    /// Waits until NCCL has completed the last call, holding the lock only for each poll.
    fn wait_until_ready(&self) -> Result<()> {
        let started = Instant::now();
        loop {
            match self.state().ok_or_else(aborted)? {
                IN_PROGRESS if started.elapsed() < POLL => thread::yield_now(),
                IN_PROGRESS => thread::sleep(POLL),
                state => return self.api.check(state),
            }
        }
    }

    /// Returns the communicator's `ncclResult_t`, or `None` after an abort.
    fn state(&self) -> Option<c_int> {
        let guard = self.lock();
        let mut state = SUCCESS;
        // SAFETY: the guard keeps the communicator live.
        let status = unsafe { (self.api.async_error)((*guard)?, &mut state) };
        Some(if status == SUCCESS { state } else { status })
    }

    fn lock(&self) -> MutexGuard<'_, Option<Comm>> {
        self.comm.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn aborted() -> Error {
    Error::cluster("the run was abandoned")
}

impl Drop for Nccl {
    fn drop(&mut self) {
        // Only an abort ends a communicator that has failed, or is still connecting.
        if self.state() != Some(SUCCESS) {
            self.abort();
        }
        if let Some(comm) = self.lock().take() {
            // SAFETY: the communicator is live, and nothing else has it.
            unsafe { (self.api.destroy)(comm) };
        }
    }
}
