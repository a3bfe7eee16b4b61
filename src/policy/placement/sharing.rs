//! Placing a model on a machine that holds others.

use super::{Machine, Placement, Shortage, Subject, place};
use crate::api::DeviceId;

/// A model that is loaded.
pub struct Neighbour<'a> {
    pub placement: &'a Placement,
    pub idle: bool,
}

/// Gives the plan, and the indices of the neighbours that must go first. An idle one goes only if
/// that puts more layers or experts on a GPU, gives a longer context or one of the first few seats,
/// or lets the model fit at all.
///
/// `neighbours` are in the order of their last use, the oldest first. The cards' free memory is
/// what they have left; the host's still includes their weights, which are page cache.
pub fn place_among(
    subject: &Subject,
    machine: &Machine,
    neighbours: &[Neighbour],
) -> Result<(Placement, Vec<usize>), Shortage> {
    let without = |leaving: &[usize]| {
        let mut machine = machine.clone();
        for (index, Neighbour { placement, .. }) in neighbours.iter().enumerate() {
            if !leaving.contains(&index) {
                let mapped = placement.holds(DeviceId::Cpu);
                machine.host_memory = machine.host_memory.saturating_sub(mapped);
                continue;
            }
            for gpu in &mut machine.gpus {
                if let Ok(room) = &mut gpu.room {
                    room.free += placement.holds(gpu.id);
                    machine.host_memory += room.cost_to_host(placement.holds(gpu.id));
                }
            }
        }
        place(subject, &machine)
    };
    let idle = (0..neighbours.len()).filter(|index| neighbours[*index].idle);
    let mut leaving: Vec<_> = idle.collect();
    let mut best = without(&leaving)?;
    for spared in leaving.clone().into_iter().rev() {
        let fewer: Vec<_> = leaving.iter().copied().filter(|i| *i != spared).collect();
        if let Ok(placement) = without(&fewer)
            && placement.slowness() <= best.slowness()
            && placement.context.tokens >= best.context.tokens
        {
            (best, leaving) = (placement, fewer);
        }
    }
    Ok((best, leaving))
}
