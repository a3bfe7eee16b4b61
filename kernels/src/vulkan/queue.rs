//! The card's queue. Submissions are numbered from 1, and each sets a timeline semaphore to its
//! number when it ends.

use std::collections::VecDeque;
use std::rc::Rc;

use ash::vk;

use super::Error;
use super::commands::{Bindings, Commands};
use super::device::Device;
use super::error::Named;

/// A command buffer, with the host's memory to flush before it runs and to invalidate after.
pub struct Recorded {
    buffer: vk::CommandBuffer,
    flushed: Vec<vk::MappedMemoryRange<'static>>,
    invalidated: Rc<[vk::MappedMemoryRange<'static>]>,
}

pub struct Queue {
    device: Rc<Device>,
    handle: vk::Queue,
    timeline: vk::Semaphore,
    pool: vk::CommandPool,
    pub submitted: u64,
    /// As far as the host has seen.
    pub finished: u64,
    /// What to invalidate after each of the submissions between.
    running: VecDeque<Rc<[vk::MappedMemoryRange<'static>]>>,
    /// Command buffers, each with the submission after which it may be recorded anew.
    spare: VecDeque<(u64, vk::CommandBuffer)>,
}

impl Queue {
    pub fn new(device: &Rc<Device>) -> Result<Self, Error> {
        let family = device.physical.queue_family;
        let mut queue = Self {
            // SAFETY: the device was made with this queue.
            handle: unsafe { device.get_device_queue(family, 0) },
            device: Rc::clone(device),
            timeline: vk::Semaphore::null(),
            pool: vk::CommandPool::null(),
            submitted: 0,
            finished: 0,
            running: VecDeque::new(),
            spare: VecDeque::new(),
        };
        let mut kind =
            vk::SemaphoreTypeCreateInfo::default().semaphore_type(vk::SemaphoreType::TIMELINE);
        let semaphore = vk::SemaphoreCreateInfo::default().push_next(&mut kind);
        let pool = vk::CommandPoolCreateInfo::default()
            .flags(vk::CommandPoolCreateFlags::RESET_COMMAND_BUFFER)
            .queue_family_index(family);
        // SAFETY: all that the infos point to is live.
        unsafe {
            queue.timeline =
                (device.create_semaphore(&semaphore, None)).named("vkCreateSemaphore")?;
            queue.pool = (device.create_command_pool(&pool, None)).named("vkCreateCommandPool")?;
        }
        Ok(queue)
    }

    /// The buffer is the caller's until it is given back.
    ///
    /// # Safety
    /// All that the commands name must be live.
    pub unsafe fn record(
        &mut self,
        commands: &Commands,
        bindings: &Bindings,
        flags: vk::CommandBufferUsageFlags,
    ) -> Result<Recorded, Error> {
        let buffer = match self.spare.front() {
            Some(&(after, buffer)) if after <= self.finished => {
                self.spare.pop_front();
                buffer
            }
            _ => {
                let info = vk::CommandBufferAllocateInfo::default()
                    .command_pool(self.pool)
                    .command_buffer_count(1);
                // SAFETY: the pool is live.
                unsafe { self.device.allocate_command_buffers(&info) }
                    .named("vkAllocateCommandBuffers")?[0]
            }
        };
        // SAFETY: it is not pending, and the caller vouches for the rest.
        let recorded = unsafe { commands.record((&self.device, bindings), buffer, flags) };
        recorded.inspect_err(|_| self.spare.push_back((0, buffer)))?;
        let [read, written] = commands.incoherent(self.device.physical.atom);
        Ok(Recorded {
            buffer,
            // What the host has written where the card will must not reach memory after it.
            flushed: [&read[..], &written].concat(),
            invalidated: written.into(),
        })
    }

    pub fn give_back(&mut self, recorded: &Recorded) {
        self.spare.push_back((self.submitted, recorded.buffer));
    }

    /// # Safety
    /// It must not be pending, and all that it names must be live.
    pub unsafe fn submit(&mut self, recorded: &Recorded) -> Result<(), Error> {
        if !recorded.flushed.is_empty() {
            // SAFETY: the caller vouches for the memory, and the ranges are whole atoms of it.
            unsafe { self.device.flush_mapped_memory_ranges(&recorded.flushed) }
                .named("vkFlushMappedMemoryRanges")?;
        }
        let (buffers, semaphores, values) =
            ([recorded.buffer], [self.timeline], [self.submitted + 1]);
        let mut timeline =
            vk::TimelineSemaphoreSubmitInfo::default().signal_semaphore_values(&values);
        let info = vk::SubmitInfo::default()
            .command_buffers(&buffers)
            .signal_semaphores(&semaphores)
            .push_next(&mut timeline);
        // SAFETY: the caller vouches for it.
        unsafe { (self.device).queue_submit(self.handle, &[info], vk::Fence::null()) }
            .named("vkQueueSubmit")?;
        self.submitted += 1;
        self.running.push_back(Rc::clone(&recorded.invalidated));
        Ok(())
    }

    /// Waits for the next submission to end, however long that takes: a hang is for the watchdog.
    pub fn finish_one(&mut self) -> Result<(), Error> {
        let (semaphores, values) = ([self.timeline], [self.finished + 1]);
        let info = vk::SemaphoreWaitInfo::default()
            .semaphores(&semaphores)
            .values(&values);
        // SAFETY: the semaphore is live.
        unsafe { self.device.wait_semaphores(&info, u64::MAX) }.named("vkWaitSemaphores")?;
        self.finished += 1;
        match self.running.pop_front().filter(|ranges| !ranges.is_empty()) {
            // SAFETY: memory is freed only once every submission has been waited for.
            Some(ranges) => unsafe { self.device.invalidate_mapped_memory_ranges(&ranges) }
                .named("vkInvalidateMappedMemoryRanges"),
            None => Ok(()),
        }
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        // SAFETY: nothing is pending once the wait returns, even on a lost device. Either handle may
        // be null.
        unsafe {
            let _ = self.device.queue_wait_idle(self.handle);
            self.device.destroy_command_pool(self.pool, None);
            self.device.destroy_semaphore(self.timeline, None);
        }
    }
}
