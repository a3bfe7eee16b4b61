//! Timing an integrated GPU against the CPU. They share their memory, so either may be the faster.

use std::error::Error;

use pilotlight_kernels::cpu::Cpu;
use pilotlight_kernels::gpu::{Card, Gpu, HostCpu};
use pilotlight_kernels::trial::seconds_for_answer;

/// The card's speed, where the CPU's is 1. Below 1, it is only an upper bound.
pub fn speed_of(card: &Card, host: HostCpu) -> Result<f64, Box<dyn Error>> {
    // Its threads have ended before the card starts, since both draw on one budget of power.
    let on_cpu = {
        let cpu = Cpu::new(host.cap, host.threads, Box::new(|| ()))?;
        seconds_for_answer(&cpu, f64::INFINITY)?
    };
    let gpu = Gpu::open(card.api(), &card.uuid, Box::new(|_| ()))?;
    Ok(on_cpu / seconds_for_answer(&gpu, on_cpu)?)
}
