//! A card's tests against the CPU: the self-test of each kernel family before its first use, and the
//! known-answer test between steps.

use std::io;

use pilotlight_kernels::cpu::{Cpu, KernelSet};
use pilotlight_kernels::gpu::{self, Gpu};
use pilotlight_kernels::trial::{Batches, Family, Miss, Trial};
use pilotlight_kernels::{Fault, StageSpec};

use super::protocol::Failure;

pub struct TestedCard {
    gpu: Gpu,
    reference: Cpu,
    /// With the kernels that new stages get.
    passed: Vec<Family>,
    /// The known-answer test. It is there before any stage is.
    probe: Option<Trial>,
    /// Why it gave up its best kernels, until the daemon has been told.
    caveat: Option<String>,
}

/// Why a self-test did not pass.
pub enum Setback {
    /// That says nothing against the card.
    OutOfMemory,
    Failed(Failure),
}

impl TestedCard {
    pub fn new(gpu: Gpu) -> io::Result<Self> {
        Ok(Self {
            gpu,
            // A virtual machine may claim instructions that it lacks.
            reference: Cpu::new(Some(KernelSet::Portable), 1, Box::new(|| ()))?,
            passed: Vec::new(),
            probe: None,
            caveat: None,
        })
    }

    pub fn gpu(&self) -> &Gpu {
        &self.gpu
    }

    pub fn take_caveat(&mut self) -> Option<String> {
        self.caveat.take()
    }

    /// Tests the base families and those of a stage, as far as they have not passed yet.
    pub fn test(&mut self, stage: Option<&StageSpec>) -> Result<(), Setback> {
        // The back end refuses a program that it has no kernels for, and says why.
        let stage = stage.filter(|spec| gpu::unsupported(&spec.program).is_none());
        let mut families = Vec::new();
        for family in Family::BASE
            .into_iter()
            .chain(stage.into_iter().flat_map(Family::of))
        {
            if !self.passed.contains(&family) && !families.contains(&family) {
                families.push(family);
            }
        }
        // Tensor cores come last, so that a failure there is known to be theirs.
        let mut trials = Vec::new();
        for batches in [Batches::Small, Batches::Large] {
            for family in &families {
                let on_cores = self.gpu.uses_tensor_cores() && family.suits_tensor_cores(batches);
                trials.push((on_cores, *family, batches));
            }
        }
        trials.sort_by_key(|(on_cores, ..)| *on_cores);

        for (on_cores, family, batches) in trials {
            let trial = Trial::new(family, batches, &self.gpu, &self.reference);
            let Err(miss) = trial.map_err(Miss::from).and_then(|mut trial| trial.run()) else {
                continue;
            };
            return match setback(&format!("the self-test of {family}"), miss) {
                // Dot products are in nearly every trial, so whichever fails, they may be the cause.
                Setback::Failed(Failure::Wrong(test))
                    if on_cores == self.gpu.uses_tensor_cores() && self.demote(&test) =>
                {
                    self.test(stage)
                }
                Setback::Failed(Failure::Driver(error)) if on_cores => {
                    Err(Setback::Failed(Failure::TensorCores(error)))
                }
                setback => Err(setback),
            };
        }
        self.passed.extend(families);
        self.keep_probe()
    }

    /// Runs the known-answer test. Without a probe, no stage has ever made anything to doubt.
    pub fn check(&mut self) -> Result<(), Failure> {
        match self.probe.as_mut().map(Trial::run) {
            // A fault of this kind would have shown in any step that it had spoilt.
            Some(Err(Miss::NotFinite { .. })) => Err(Failure::NotFinite),
            Some(Err(miss)) => Err(failure(KNOWN_ANSWER, miss)),
            _ => Ok(()),
        }
    }

    /// Changes to plainer kernels, if there are any.
    fn demote(&mut self, test: &str) -> bool {
        let (what, instead) = match self.gpu.uses_tensor_cores() {
            true => ("tensor cores", "dp4a"),
            false => ("integer dot products", "floats"),
        };
        if !self.gpu.multiply_plainly() {
            return false;
        }
        self.passed.clear();
        self.caveat = Some(format!(
            "its {what} compute wrong numbers ({test}), so it uses {instead} and prompts are slower; \
             try another driver version, and undo any overclocking"
        ));
        true
    }

    /// Its first run makes the driver allocate all that later ones need.
    fn keep_probe(&mut self) -> Result<(), Setback> {
        if self.probe.is_none() {
            let probe = Trial::probe(&self.gpu, &self.reference).map_err(Miss::from);
            let probe = probe.and_then(|mut probe| probe.run().map(|_| probe));
            self.probe = Some(probe.map_err(|miss| setback(KNOWN_ANSWER, miss))?);
        }
        Ok(())
    }
}

const KNOWN_ANSWER: &str = "the known-answer test";

fn setback(test: &str, miss: Miss) -> Setback {
    match miss {
        Miss::Fault(Fault::OutOfMemory) => Setback::OutOfMemory,
        // Capturing a graph takes memory too.
        Miss::Fault(Fault::Device(error)) if error.is_out_of_memory() => Setback::OutOfMemory,
        miss => Setback::Failed(failure(test, miss)),
    }
}

fn failure(test: &str, miss: Miss) -> Failure {
    match miss {
        Miss::Fault(Fault::Device(error)) => Failure::Driver(error),
        miss => Failure::Wrong(format!("{test} {miss}")),
    }
}
