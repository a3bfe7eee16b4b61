//! The processor, its kernel set, and the number of threads.

use pilotlight_kernels::cpu::{Cpu, KernelSet};

use super::Patient;
use crate::api::{Finding, Subject::Cpu as CPU};
use crate::config;
use crate::host::{self, Cores};

struct Facts {
    name: String,
    best: KernelSet,
    /// The set that a running daemon's worker has settled on.
    in_use: Option<KernelSet>,
    cores: Cores,
}

pub fn examine(patient: &Patient) -> Vec<Finding> {
    let best = match Cpu::new(None, 1, Box::new(|| {})) {
        Ok(cpu) => cpu.kernels(),
        Err(error) => {
            return vec![CPU.problem(format!(
                "No compute thread can be started: {error}. Raise the limit on tasks."
            ))];
        }
    };
    let mut devices = patient.status().into_iter().flat_map(|it| &it.devices);
    let worker = devices.find(|device| !device.id.is_gpu());
    let facts = Facts {
        name: host::cpu_name(),
        best,
        in_use: worker.and_then(|it| it.kernels.as_ref()?.parse().ok()),
        cores: Cores::read(),
    };
    judge(&facts, &patient.config.cpu)
}

fn judge(facts: &Facts, config: &config::Cpu) -> Vec<Finding> {
    let Facts {
        name, best, cores, ..
    } = facts;
    let allowed = config.kernels.map_or(*best, |cap| cap.min(*best));
    let set = facts.in_use.unwrap_or(allowed);
    let kernels = format!("{name}, with the {set} kernels.");
    let kernels = if set < allowed {
        CPU.note(format!(
            "{kernels} It claims {allowed}, but those did not work; the log says why."
        ))
    } else if set < *best {
        CPU.note(format!(
            "{kernels} Remove cpu.kernels to use {best}, which is faster."
        ))
    } else if set < KernelSet::Avx2 && cfg!(target_arch = "x86_64") {
        CPU.note(format!("{kernels} It has no AVX2, so it is slow. If this is a virtual machine, set its CPU type to \"host\"."))
    } else {
        CPU.ok(kernels)
    };
    let count = |threads| match threads {
        1 => "1 thread".to_owned(),
        _ => format!("{threads} threads"),
    };
    let reason = &cores.reason;
    let threads = match config.threads {
        None => CPU.ok(format!("{}, for {reason}.", count(cores.threads))),
        Some(threads) if threads > cores.ceiling => CPU.note(format!(
            "{} by cpu.threads, with only {reason}. They wait for each other; remove the setting.",
            count(threads)
        )),
        Some(threads) => CPU.ok(format!("{} by cpu.threads, with {reason}.", count(threads))),
    };
    vec![kernels, threads]
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::Level::{Note, Ok};
    use crate::doctor::assert_findings;

    #[test]
    fn settings_that_cost_speed_are_notes() {
        let mut facts = Facts {
            name: "EPYC".into(),
            best: KernelSet::Avx512,
            in_use: None,
            cores: Cores {
                threads: 2,
                ceiling: 2,
                reason: "a cgroup quota of 2 CPUs".into(),
            },
        };
        let plain = config::Cpu::default();
        let wanted = [(Ok, "avx512"), (Ok, "2 threads, for a cgroup quota")];
        assert_findings(&judge(&facts, &plain), &wanted);
        let costly = config::Cpu {
            threads: Some(8),
            kernels: Some(KernelSet::Avx2),
        };
        let wanted = [(Note, "Remove cpu.kernels"), (Note, "8 threads by cpu.")];
        assert_findings(&judge(&facts, &costly), &wanted);
        facts.in_use = Some(KernelSet::Avx2);
        assert_findings(&judge(&facts, &plain)[..1], &[(Note, "did not work")]);
    }
}
