//! The few functions of NCCL that a sum needs, from the library that libtorch brings.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::null_mut;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Mutex, MutexGuard, OnceLock};
use std::time::{Duration, Instant};

use tch::{Device, Kind, Tensor};

use super::cuda::{SideStream, load};
use crate::{Error, Result};

// From `nccl.h`.
const FLOAT32: c_int = 7;
const SUM: c_int = 0;
const IN_PROGRESS: c_int = 7;

#[repr(C)]
struct UniqueId([u8; 128]);

type Comm = *mut c_void;

struct Api {
    unique_id: unsafe extern "C" fn(*mut UniqueId) -> c_int,
    init: unsafe extern "C" fn(*mut Comm, c_int, UniqueId, c_int) -> c_int,
    all_reduce:
        unsafe extern "C" fn(*const c_void, *mut c_void, usize, c_int, c_int, Comm, *mut c_void) -> c_int,
    group_start: unsafe extern "C" fn() -> c_int,
    group_end: unsafe extern "C" fn() -> c_int,
    async_error: unsafe extern "C" fn(Comm, *mut c_int) -> c_int,
    abort: unsafe extern "C" fn(Comm) -> c_int,
    destroy: unsafe extern "C" fn(Comm) -> c_int,
    error_string: unsafe extern "C" fn(c_int) -> *const c_char,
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
            init: function!(b"ncclCommInitRank"),
            all_reduce: function!(b"ncclAllReduce"),
            group_start: function!(b"ncclGroupStart"),
            group_end: function!(b"ncclGroupEnd"),
            async_error: function!(b"ncclCommGetAsyncError"),
            abort: function!(b"ncclCommAbort"),
            destroy: function!(b"ncclCommDestroy"),
            error_string: function!(b"ncclGetErrorString"),
        })
    }

    fn check(&self, status: c_int) -> Result<()> {
        if status == 0 || status == IN_PROGRESS {
            return Ok(());
        }
        // SAFETY: NCCL has a constant string for every number.
        let text = unsafe { CStr::from_ptr((self.error_string)(status)) }.to_string_lossy();
        Err(Error::cluster(format!("NCCL failed: {text}; NCCL_DEBUG=WARN has it say more")))
    }
}

/// One rank's communicator, which has a stream of its own.
pub(crate) struct Nccl {
    api: &'static Api,
    comm: Comm,
    device: Device,
    stream: SideStream,
    /// Held during each call but an abort.
    turn: Mutex<()>,
    aborted: AtomicBool,
}

// SAFETY: any thread may use a communicator, one at a time, which `turn` sees to.
unsafe impl Send for Nccl {}
// SAFETY: as above.
unsafe impl Sync for Nccl {}

impl Nccl {
    /// One rank makes it, and all [`join`](Self::join) with it.
    pub(crate) fn invitation() -> Result<Vec<u8>> {
        let (api, mut id) = (Api::get()?, UniqueId([0; 128]));
        // SAFETY: the pointer is to a live id.
        api.check(unsafe { (api.unique_id)(&mut id) }).map(|()| id.0.to_vec())
    }

    /// Waits for all ranks. `gpu` must be the calling thread's.
    pub(crate) fn join(invitation: &[u8], rank: usize, ranks: usize, gpu: usize) -> Result<Self> {
        let (api, stream, mut comm) = (Api::get()?, SideStream::new(gpu)?, null_mut());
        let id = UniqueId(invitation.try_into().map_err(Error::cluster)?);
        // SAFETY: the pointer is to a live place.
        api.check(unsafe { (api.init)(&mut comm, ranks as c_int, id, rank as c_int) })?;
        Ok(Self {
            api,
            comm,
            device: Device::Cuda(gpu),
            stream,
            turn: Mutex::new(()),
            aborted: AtomicBool::new(false),
        })
    }

    /// Starts to sum each rank's tensors in place. They must be kept until [`finish`](Self::finish).
    ///
    /// It takes all ranks of this process, and launches them as one. Otherwise a call on another thread
    /// that waits for one rank's kernel could keep a second rank from launching, and neither would end.
    pub(crate) fn all_reduce(ranks: &[(&Self, &[Tensor])]) -> Result<()> {
        let (api, mut turns) = (Api::get()?, Vec::new());
        for (rank, tensors) in ranks {
            let plain = |tensor: &Tensor| {
                (tensor.kind(), tensor.device()) == (Kind::Float, rank.device) && tensor.is_contiguous()
            };
            assert!(tensors.iter().all(plain), "NCCL sums contiguous floats on its own GPU");
            rank.stream.follow_main()?;
            turns.push(rank.take_turn()?);
        }
        let mut sums =
            ranks.iter().flat_map(|(rank, tensors)| tensors.iter().map(move |tensor| (rank, tensor)));
        // SAFETY: the communicators are live, and each tensor has as many floats as we say.
        unsafe {
            api.check((api.group_start)())?;
            let started = sums.try_for_each(|(rank, tensor)| {
                let floats = tensor.data_ptr();
                api.check((api.all_reduce)(
                    floats,
                    floats,
                    tensor.numel(),
                    FLOAT32,
                    SUM,
                    rank.comm,
                    rank.stream.handle,
                ))
            });
            started.and(api.check((api.group_end)()))
        }
    }

    /// Waits for the sums, or for an abort.
    pub(crate) fn finish(&self) -> Result<()> {
        self.stream.wait()?;
        self.take_turn().map(drop)
    }

    /// An error that NCCL has met in the background.
    pub(crate) fn poll(&self) -> Result<()> {
        let (Ok(_turn), mut status) = (self.turn.try_lock(), 0) else { return Ok(()) };
        if self.aborted.load(SeqCst) {
            return Ok(());
        }
        // SAFETY: the communicator is live.
        self.api.check(unsafe { (self.api.async_error)(self.comm, &mut status) }).and(self.api.check(status))
    }

    /// Ends the sums that wait for a peer which is gone, and so frees the threads that wait for them.
    pub(crate) fn abort(&self) {
        if self.aborted.swap(true, SeqCst) {
            return;
        }
        // A call that takes longer than this is stuck inside NCCL, and an abort is what ends it.
        let deadline = Instant::now() + Duration::from_millis(500);
        while self.turn.try_lock().is_err() && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(1));
        }
        // SAFETY: the communicator is live until now, and no later call uses it.
        unsafe { (self.api.abort)(self.comm) };
    }

    fn take_turn(&self) -> Result<MutexGuard<'_, ()>> {
        let turn = self.turn.lock().unwrap();
        if self.aborted.load(SeqCst) { Err(Error::cluster("the run was abandoned")) } else { Ok(turn) }
    }
}

impl Drop for Nccl {
    fn drop(&mut self) {
        if !self.aborted.load(SeqCst) {
            // SAFETY: the communicator is live, and nothing else has it.
            unsafe { (self.api.destroy)(self.comm) };
        }
    }
}
