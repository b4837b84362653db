//! Which instructions the kernels use, and whether they apply.

use std::cell::Cell;
use std::env;
use std::sync::LazyLock;

use tch::{Device, Kind, Tensor};

use crate::autocast::Autocast;

/// The values of PyTorch's `ATEN_CPU_CAPABILITY`, which limits our kernels as it does libtorch's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Capability {
    Default,
    Avx2,
    Avx512,
}

static AVAILABLE: LazyLock<Capability> = LazyLock::new(|| {
    detect().min(match env::var("ATEN_CPU_CAPABILITY").as_deref() {
        Ok("default") => Capability::Default,
        Ok("avx2") => Capability::Avx2,
        _ => Capability::Avx512,
    })
});

thread_local! {
    static LIMIT: Cell<Capability> = const { Cell::new(Capability::Avx512) };
}

fn detect() -> Capability {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2")
        && is_x86_feature_detected!("fma")
        && is_x86_feature_detected!("popcnt")
    {
        let is_wide = is_x86_feature_detected!("avx512f") && is_x86_feature_detected!("avx512dq");
        return if is_wide { Capability::Avx512 } else { Capability::Avx2 };
    }
    Capability::Default
}

/// Runs `work` with at most these instructions in the operators that it calls, for tests and benchmarks.
pub fn with_capability<T>(limit: Capability, work: impl FnOnce() -> T) -> T {
    let before = LIMIT.replace(limit);
    let result = work();
    LIMIT.set(before);
    result
}

/// Returns whether the kernels take these tensors.
pub fn has_kernels<'a>(tensors: impl IntoIterator<Item = &'a Tensor>) -> bool {
    Cpu::taking(tensors).is_some()
}

/// Proof that the processor has AVX2 and FMA, and perhaps AVX-512.
#[derive(Clone, Copy, Debug)]
pub(super) struct Cpu(Capability);

impl Cpu {
    /// Returns `None` if the reference must run.
    pub(super) fn taking<'a>(tensors: impl IntoIterator<Item = &'a Tensor>) -> Option<Self> {
        let is_plain = |tensor: &Tensor| {
            tensor.f_kind().is_ok_and(|kind| kind == Kind::Float)
                && tensor.device() == Device::Cpu
                && !(tensor.is_sparse() || tensor.is_mkldnn())
                && tensor.numel() > 0
        };
        let capability = LIMIT.get().min(*AVAILABLE);
        (capability > Capability::Default
            && !Autocast::is_on(Device::Cpu)
            && tensors.into_iter().all(is_plain))
        .then_some(Self(capability))
    }

    pub(super) fn has_avx512(self) -> bool {
        self.0 == Capability::Avx512
    }

    pub(super) fn lanes(self) -> usize {
        if self.has_avx512() { 16 } else { 8 }
    }

    /// Returns how many floats a kernel may keep in the second-level cache, beside what streams through it.
    pub(super) fn cached_floats(self) -> usize {
        if self.has_avx512() { 1 << 17 } else { 48 << 10 }
    }
}

/// Evaluates an expression with `V` as the processor's vector type. What it calls must be `#[inline(always)]`, or is
/// compiled without those instructions.
///
/// Each use has functions of its own, so that a profile names the kernel.
macro_rules! dispatch {
    ($cpu:expr, $work:expr) => {{
        #[cfg(target_arch = "x86_64")]
        if $crate::kernels::cpu::Cpu::has_avx512($cpu) {
            dispatch!(@ avx512, "avx2,fma,popcnt,avx512f,avx512dq", F32x16, $work)
        } else {
            dispatch!(@ avx2, "avx2,fma,popcnt", F32x8, $work)
        }
        #[cfg(not(target_arch = "x86_64"))]
        unreachable!("no other architecture has a `Cpu`")
    }};
    (@ $name:ident, $features:literal, $vector:ident, $work:expr) => {{
        type V = $crate::kernels::x86::$vector;

        #[inline(never)]
        #[target_feature(enable = $features)]
        fn $name<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        let work = $crate::kernels::cpu::closure(
            #[inline(always)]
            || $work,
        );
        // SAFETY: a `Cpu` shows that the processor has these features.
        unsafe { $name(work) }
    }};
}

pub(super) use dispatch;

/// Lets a closure have an attribute, which only an argument may.
pub(super) fn closure<R, F: FnOnce() -> R>(work: F) -> F {
    work
}
