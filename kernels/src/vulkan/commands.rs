//! The commands of one submission, and their recording into a command buffer.

use ash::vk;
use vk::{AccessFlags as Access, PipelineStageFlags as Stage};

use super::Error;
use super::device::Device;
use super::error::Named;
use super::memory::Place;
use super::pipelines::Launch;
use crate::gpu::driver::Address;

/// The blocks that every card takes along each side of a dispatch.
const LONGEST_SIDE: usize = 65_535;

/// As much as `vkCmdUpdateBuffer` takes.
pub const ALL_ARGUMENT_BYTES: usize = 65_536;
/// No kernel's struct is longer.
const ARGUMENT_BYTES: usize = 256;

/// What all launches share. Arguments are longer than the 128 bytes of push constants that every card
/// has. So each command buffer starts by writing those of its launches into one buffer on the card.
#[derive(Clone, Copy)]
pub struct Bindings {
    pub layout: vk::PipelineLayout,
    pub arguments: (Address, Place),
}

pub enum Command<'a> {
    Copy { from: Place, to: Place, bytes: u64 },
    Clear { at: Place, bytes: u64 },
    Dispatch(Dispatch, &'a [u8]),
}

#[derive(Clone, Copy)]
pub struct Dispatch {
    pub pipeline: vk::Pipeline,
    pub grid: [usize; 3],
    pub part: Part,
}

/// Some blocks of a launch.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Part {
    pub first: [usize; 3],
    pub blocks: [usize; 3],
}

/// Divides a grid into parts of up to `most` blocks, in the order that the card would take them.
pub fn parts(grid: [usize; 3], most: usize) -> impl Iterator<Item = Part> {
    let mut left = most;
    let steps = grid.map(|side| {
        let count = side.div_ceil(left.clamp(1, LONGEST_SIDE));
        let step = side.div_ceil(count.max(1)).max(1);
        left /= step;
        step
    });
    let along = move |side: usize| (0..grid[side]).step_by(steps[side]);
    let firsts =
        along(2).flat_map(move |z| along(1).flat_map(move |y| along(0).map(move |x| [x, y, z])));
    firsts.map(move |first| Part {
        first,
        blocks: [0, 1, 2].map(|side| steps[side].min(grid[side] - first[side])),
    })
}

/// The stages and the accesses of a kind of command.
type Scope = (Stage, Access);

const fn scope(stage: Stage, first: Access, second: Access) -> Scope {
    (stage, Access::from_raw(first.as_raw() | second.as_raw()))
}

const COPYING: Scope = scope(
    Stage::TRANSFER,
    Access::TRANSFER_READ,
    Access::TRANSFER_WRITE,
);
const COMPUTING: Scope = scope(
    Stage::COMPUTE_SHADER,
    Access::SHADER_READ,
    Access::SHADER_WRITE,
);

#[derive(Default)]
pub struct Commands {
    /// Each with the offset of its arguments, which have been moved out of it.
    list: Vec<(Command<'static>, u32)>,
    arguments: Vec<u8>,
    pub work: usize,
}

impl Commands {
    pub fn is_empty(&self) -> bool {
        self.list.is_empty()
    }

    pub fn is_full(&self) -> bool {
        self.arguments.len() + ARGUMENT_BYTES > ALL_ARGUMENT_BYTES
    }

    pub fn push(&mut self, command: Command, work: usize) {
        let offset = self.arguments.len();
        let command = match command {
            Command::Copy { from, to, bytes } => Command::Copy { from, to, bytes },
            Command::Clear { at, bytes } => Command::Clear { at, bytes },
            Command::Dispatch(dispatch, arguments) => {
                assert!(arguments.len() <= ARGUMENT_BYTES);
                self.arguments.extend_from_slice(arguments);
                let end = self.arguments.len().next_multiple_of(16);
                self.arguments.resize(end, 0);
                Command::Dispatch(dispatch, &[])
            }
        };
        self.list.push((command, offset as u32));
        self.work += work;
    }

    /// The host's memory that they read, and that they write, where the card does not look in its cache.
    pub fn incoherent(&self, atom: u64) -> [Vec<vk::MappedMemoryRange<'static>>; 2] {
        [0, 1].map(|side| {
            let ranges = self.list.iter().filter_map(|(command, _)| {
                let Command::Copy { from, to, bytes } = command else {
                    return None;
                };
                let Place {
                    offset, incoherent, ..
                } = *[from, to][side];
                let (start, end) = (
                    offset / atom * atom,
                    (offset + bytes).next_multiple_of(atom),
                );
                let range = vk::MappedMemoryRange::default().memory(incoherent?);
                Some(range.offset(start).size(end - start))
            });
            ranges.collect()
        })
    }

    /// Each command waits for the one before, in this submission or an earlier one, and the host sees
    /// all that they wrote. Barriers name no more stages than they must, since each costs a flush.
    ///
    /// # Safety
    /// The command buffer must not be pending, and all that the commands name must be live.
    pub unsafe fn record(
        &self,
        (device, bindings): (&Device, &Bindings),
        buffer: vk::CommandBuffer,
        flags: vk::CommandBufferUsageFlags,
    ) -> Result<(), Error> {
        let either = (COPYING.0 | COMPUTING.0, COPYING.1 | COMPUTING.1);
        let barrier = |before: Scope, after: Scope| {
            let written = before.1 & (Access::TRANSFER_WRITE | Access::SHADER_WRITE);
            let barriers = [vk::MemoryBarrier::default()
                .src_access_mask(written)
                .dst_access_mask(after.1)];
            let none = vk::DependencyFlags::empty();
            // SAFETY: the buffer is being recorded.
            unsafe {
                device.cmd_pipeline_barrier(buffer, before.0, after.0, none, &barriers, &[], &[])
            }
        };
        let info = vk::CommandBufferBeginInfo::default().flags(flags);
        // SAFETY: the caller vouches for the handles, and `push` for the size of the arguments.
        unsafe {
            (device.begin_command_buffer(buffer, &info)).named("vkBeginCommandBuffer")?;
            barrier(either, either);
            if !self.arguments.is_empty() {
                device.cmd_update_buffer(buffer, bindings.arguments.1.buffer, 0, &self.arguments);
                barrier(COPYING, COMPUTING);
            }
            let mut last = None;
            for (command, offset) in &self.list {
                let scope = match command {
                    Command::Dispatch(..) => COMPUTING,
                    _ => COPYING,
                };
                if let Some(last) = last.replace(scope) {
                    barrier(last, scope);
                }
                record_one((device, bindings), buffer, command, *offset);
            }
            barrier(either, (Stage::HOST, Access::HOST_READ));
            (device.end_command_buffer(buffer)).named("vkEndCommandBuffer")
        }
    }
}

/// # Safety
/// As for [`Commands::record`], and the buffer must have been begun.
unsafe fn record_one(
    (device, bindings): (&Device, &Bindings),
    buffer: vk::CommandBuffer,
    command: &Command,
    offset: u32,
) {
    let (compute, layout) = (vk::PipelineBindPoint::COMPUTE, bindings.layout);
    // SAFETY: the caller vouches for it.
    unsafe {
        match *command {
            Command::Copy { from, to, bytes } => {
                let region = vk::BufferCopy {
                    src_offset: from.offset,
                    dst_offset: to.offset,
                    size: bytes,
                };
                device.cmd_copy_buffer(buffer, from.buffer, to.buffer, &[region]);
            }
            Command::Clear { at, bytes } => {
                device.cmd_fill_buffer(buffer, at.buffer, at.offset, bytes, 0);
            }
            Command::Dispatch(
                Dispatch {
                    pipeline,
                    grid,
                    part,
                },
                _,
            ) => {
                let arguments = bindings.arguments.0 + u64::from(offset);
                let halves = [(part.first, arguments), (grid, arguments >> 32)];
                let launch: Launch =
                    halves.map(|([x, y, z], half)| [x as u32, y as u32, z as u32, half as u32]);
                let (stage, pushed) = (vk::ShaderStageFlags::COMPUTE, bytemuck::bytes_of(&launch));
                let [x, y, z] = part.blocks.map(|count| count as u32);
                device.cmd_bind_pipeline(buffer, compute, pipeline);
                device.cmd_push_constants(buffer, layout, stage, 0, pushed);
                device.cmd_dispatch(buffer, x, y, z);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parts_take_every_block_once_and_keep_to_their_limits() {
        for grid in [
            [1, 1, 1],
            [8, 112, 3],
            [70_000, 2, 1],
            [3, 7, 500],
            [5, 0, 2],
        ] {
            for most in [1, 7, 64, 1000, usize::MAX] {
                let mut taken = vec![0; grid.iter().product()];
                for Part { first, blocks } in parts(grid, most) {
                    assert!(blocks.iter().product::<usize>() <= most);
                    assert!(blocks.iter().all(|side| (1..=LONGEST_SIDE).contains(side)));
                    let along = |side: usize| first[side]..first[side] + blocks[side];
                    for (y, z) in along(2).flat_map(|z| along(1).map(move |y| (y, z))) {
                        along(0).for_each(|x| taken[(z * grid[1] + y) * grid[0] + x] += 1);
                    }
                }
                assert!(taken.iter().all(|times| *times == 1), "{grid:?} by {most}");
            }
        }
        assert_eq!(parts([8, 112, 3], usize::MAX).count(), 1);
    }
}
