//! The CPU back end.
//!
//! **Same bytes.** With one kernel set, a token's logits depend only on the weights and the tokens
//! before it: not on the batch, the threads, the stages or the pages. `product` and `attention` say
//! how each keeps that.

mod append;
mod attention;
mod combine;
mod detached;
mod disjoint;
mod elementwise;
mod experts;
mod halves;
mod input;
mod kernel_set;
mod narrowing;
mod pool;
mod product;
mod recur;
mod routing;
mod simd;
mod stage;
mod unpack;
mod unrolled;
mod vectors;

use std::rc::Rc;

use detached::Detached;
pub(crate) use detached::DetachedExperts;
pub(crate) use elementwise::all_finite;
pub use kernel_set::KernelSet;
use pool::Pool;
use simd::Simd;
use stage::CpuStage;
pub(crate) use unpack::dequantize;

use crate::{Backend, Fault, Memory, Op, Progress, Stage, StageSpec};

#[cfg(target_endian = "big")]
compile_error!("weight files are little-endian, and the kernels read them as they lie");

/// Hides the type of a kernel set.
trait Compile {
    fn stage(
        &self,
        pool: Rc<Pool>,
        spec: StageSpec,
        memory: Memory,
    ) -> Result<Box<dyn Stage>, Fault>;
    fn experts(
        &self,
        pool: Rc<Pool>,
        ops: &[Op],
        tokens: usize,
        memory: &Memory,
    ) -> Box<dyn DetachedExperts>;
}

impl<S: Simd> Compile for S {
    fn stage(
        &self,
        pool: Rc<Pool>,
        spec: StageSpec,
        memory: Memory,
    ) -> Result<Box<dyn Stage>, Fault> {
        Ok(Box::new(CpuStage::new(*self, pool, spec, memory)?))
    }

    fn experts(
        &self,
        pool: Rc<Pool>,
        ops: &[Op],
        tokens: usize,
        memory: &Memory,
    ) -> Box<dyn DetachedExperts> {
        Box::new(Detached::new(*self, pool, ops, tokens, memory))
    }
}

pub struct Cpu {
    kernels: KernelSet,
    compile: Box<dyn Compile>,
    pool: Rc<Pool>,
}

impl Cpu {
    /// Starts `threads` threads, counting the caller's, on the best kernel set that this CPU has and
    /// `cap` allows.
    pub fn new(
        cap: Option<KernelSet>,
        threads: usize,
        progress: Progress,
    ) -> std::io::Result<Self> {
        let (kernels, compile) = best(cap);
        Ok(Self {
            kernels,
            compile,
            pool: Rc::new(Pool::new(threads, progress)?),
        })
    }

    /// The set that [`Self::new`] would take.
    pub(crate) fn best_kernels(cap: Option<KernelSet>) -> KernelSet {
        best(cap).0
    }

    pub fn kernels(&self) -> KernelSet {
        self.kernels
    }

    /// Prepares these experts for up to so many tokens. `memory` must hold their weights.
    pub(crate) fn detach_experts(
        &self,
        ops: &[Op],
        tokens: usize,
        memory: &Memory,
    ) -> Box<dyn DetachedExperts> {
        self.compile
            .experts(Rc::clone(&self.pool), ops, tokens, memory)
    }
}

impl Backend for Cpu {
    fn compile(&self, spec: StageSpec, memory: Memory) -> Result<Box<dyn Stage>, Fault> {
        self.compile.stage(Rc::clone(&self.pool), spec, memory)
    }
}

fn best(cap: Option<KernelSet>) -> (KernelSet, Box<dyn Compile>) {
    let sets = KernelSet::ALL.iter().copied().rev();
    let mut allowed = sets.filter(|set| cap.is_none_or(|cap| *set <= cap));
    let best = allowed.find_map(|set| Some((set, detect(set)?)));
    best.expect("every CPU has the portable set, and every cap allows it")
}

fn detect(set: KernelSet) -> Option<Box<dyn Compile>> {
    fn compiler<S: Simd>(simd: S) -> Box<dyn Compile> {
        Box::new(simd)
    }

    match set {
        KernelSet::Portable => Some(compiler(simd::Portable)),
        #[cfg(target_arch = "x86_64")]
        KernelSet::Sse => simd::Sse::detect().map(compiler),
        #[cfg(target_arch = "x86_64")]
        KernelSet::Avx => simd::Avx::detect().map(compiler),
        #[cfg(target_arch = "x86_64")]
        KernelSet::Avx2 => simd::Avx2::<false>::detect().map(compiler),
        #[cfg(target_arch = "x86_64")]
        KernelSet::AvxVnni => simd::Avx2::<true>::detect().map(compiler),
        #[cfg(target_arch = "x86_64")]
        KernelSet::Avx512 => simd::Avx512::detect().map(compiler),
        #[cfg(target_arch = "aarch64")]
        KernelSet::Neon => simd::Neon::<false>::detect().map(compiler),
        #[cfg(target_arch = "aarch64")]
        KernelSet::NeonDot => simd::Neon::<true>::detect().map(compiler),
        _ => None,
    }
}
