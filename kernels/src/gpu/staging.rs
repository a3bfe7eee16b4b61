//! Uploads through two pinned buffers: the host fills one while the card empties the other.

use std::rc::Rc;

use super::Error;
use super::driver::{Address, Context, Event, Pinned, Waiting};

pub struct Staging {
    context: Rc<Context>,
    /// The next to be filled is first.
    buffers: [Buffer; 2],
}

struct Buffer {
    memory: Pinned,
    emptied: Box<dyn Event>,
    in_flight: bool,
}

impl Staging {
    /// With two buffers of `bytes` each.
    pub fn new(context: &Rc<Context>, bytes: usize) -> Result<Self, Error> {
        let buffer = || {
            Ok::<_, Error>(Buffer {
                memory: Pinned::new(context, bytes)?,
                emptied: Rc::clone(context).event(Waiting::Asleep)?,
                in_flight: false,
            })
        };
        Ok(Self {
            context: Rc::clone(context),
            buffers: [buffer()?, buffer()?],
        })
    }

    pub fn capacity(&self) -> usize {
        self.buffers[0].memory.capacity()
    }

    /// Queues the upload of `bytes`, which `fill` provides.
    pub fn send(
        &mut self,
        to: Address,
        bytes: usize,
        fill: impl FnOnce(&mut [u8]),
    ) -> Result<(), Error> {
        let buffer = &mut self.buffers[0];
        if buffer.in_flight {
            buffer.emptied.wait()?;
        }
        fill(&mut buffer.memory.bytes_mut()[..bytes]);
        self.context.upload(to, &buffer.memory, 0..bytes)?;
        buffer.emptied.record()?;
        self.context.submit()?;
        buffer.in_flight = true;
        self.buffers.swap(0, 1);
        Ok(())
    }

    /// The host has waited for the whole stream.
    pub fn drained(&mut self) {
        self.buffers
            .iter_mut()
            .for_each(|buffer| buffer.in_flight = false);
    }
}
