//! The [`Driver`] over cudarc's raw calls.
//!
//! cudarc's own safe layer records events around every use of a buffer, and here all work is in one
//! stream, which belongs to the context.

use std::ffi::{CStr, c_void};
use std::ptr::{null, null_mut};
use std::rc::Rc;

use cudarc::driver::sys;

use super::Error;
use super::modules::Modules;
use crate::gpu;
use crate::gpu::driver::{Address, Driver, Event, Graph, Grid, Waiting};
use crate::gpu::kernel::Kernel;

/// Calls the driver, and names the function in the error.
macro_rules! call {
    ($function:ident($($argument:expr),* $(,)?)) => {
        $crate::cuda::driver::check(
            stringify!($function),
            cudarc::driver::sys::$function($($argument),*),
        )
    };
}
pub(super) use call;

/// A newer driver has codes that cudarc's enum lacks, so it is never matched on.
pub fn check(call: &str, result: sys::CUresult) -> Result<(), Error> {
    let code = result as u32;
    if code == 0 {
        return Ok(());
    }
    let mut text = null();
    // SAFETY: the driver leaves the pointer null, or points it at a string that lasts for ever.
    let text = unsafe {
        let _ = sys::cuGetErrorString(result, &mut text);
        if text.is_null() {
            c"unknown"
        } else {
            CStr::from_ptr(text)
        }
    };
    Err(Error::Call {
        call: call.trim_end_matches("_v2").to_owned(),
        code,
        text: text.to_string_lossy().into_owned(),
    })
}

pub struct Context {
    handle: sys::CUcontext,
    stream: sys::CUstream,
    modules: Modules,
}

impl Context {
    pub fn create(ordinal: u32, modules: Modules) -> Result<Self, Error> {
        let (mut device, mut handle) = (0, null_mut());
        // SAFETY: each pointer is to a live value.
        unsafe {
            call!(cuDeviceGet(&mut device, ordinal as i32))?;
            call!(cuCtxCreate_v2(&mut handle, 0, device))?;
            let mut context = Self {
                handle,
                stream: null_mut(),
                modules,
            };
            let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
            call!(cuStreamCreate(&mut context.stream, flags))?;
            Ok(context)
        }
    }
}

impl Driver for Context {
    fn bind(&self) -> Result<(), gpu::Error> {
        // SAFETY: the handle is live.
        Ok(unsafe { call!(cuCtxSetCurrent(self.handle)) }?)
    }

    fn free_memory(&self) -> Result<u64, gpu::Error> {
        let (mut free, mut total) = (0, 0);
        // SAFETY: each pointer is to a live integer.
        unsafe { call!(cuMemGetInfo_v2(&mut free, &mut total)) }?;
        Ok(free as u64)
    }

    /// The driver rounds each allocation up to 2 MiB, and has no limit on one.
    fn piece_bytes(&self) -> usize {
        usize::MAX
    }

    fn allocate(&self, bytes: usize) -> Result<Address, gpu::Error> {
        let mut address = 0;
        // SAFETY: the pointer is to a live integer.
        unsafe { call!(cuMemAlloc_v2(&mut address, bytes)) }?;
        Ok(address)
    }

    unsafe fn free(&self, address: Address) {
        // SAFETY: the caller vouches for it.
        let _ = unsafe { sys::cuMemFree_v2(address) };
    }

    fn pin(&self, bytes: usize) -> Result<*mut u8, gpu::Error> {
        let mut start = null_mut();
        // SAFETY: the pointer is to a live value.
        unsafe { call!(cuMemHostAlloc(&mut start, bytes, 0)) }?;
        Ok(start.cast())
    }

    unsafe fn unpin(&self, start: *mut u8) {
        // SAFETY: the caller vouches for it.
        let _ = unsafe { sys::cuMemFreeHost(start.cast()) };
    }

    unsafe fn copy_up(&self, to: Address, from: *mut u8, bytes: usize) -> Result<(), gpu::Error> {
        // SAFETY: the caller vouches for the host's range.
        Ok(unsafe { call!(cuMemcpyHtoDAsync_v2(to, from.cast(), bytes, self.stream)) }?)
    }

    unsafe fn copy_down(&self, to: *mut u8, from: Address, bytes: usize) -> Result<(), gpu::Error> {
        // SAFETY: the caller vouches for the host's range.
        Ok(unsafe { call!(cuMemcpyDtoHAsync_v2(to.cast(), from, bytes, self.stream)) }?)
    }

    fn clear(&self, address: Address, bytes: usize) -> Result<(), gpu::Error> {
        // SAFETY: it touches only the card's memory.
        Ok(unsafe { call!(cuMemsetD8Async(address, 0, bytes, self.stream)) }?)
    }

    fn load(&self, kernel: Kernel) -> Result<(), gpu::Error> {
        Ok(self.modules.load(kernel)?)
    }

    fn launch(&self, kernel: Kernel, grid: Grid, arguments: &[u8]) -> Result<(), gpu::Error> {
        let (function, bytes) = self.modules.function(kernel);
        assert_eq!(arguments.len(), bytes, "the arguments of {kernel:?}");
        let [x, y, z] = grid.blocks.map(|count| count as u32);
        let (threads, shared) = (grid.threads as u32, grid.shared_bytes as u32);
        let mut list = [arguments.as_ptr().cast_mut().cast::<c_void>()];
        let (list, stream) = (list.as_mut_ptr(), self.stream);
        // SAFETY: the driver copies the arguments, which have the size that the PTX declares, at once.
        Ok(unsafe {
            call!(cuLaunchKernel(
                function.0,
                x,
                y,
                z,
                threads,
                1,
                1,
                shared,
                stream,
                list,
                null_mut()
            ))
        }?)
    }

    /// Work starts as soon as it is queued.
    fn submit(&self) -> Result<(), gpu::Error> {
        Ok(())
    }

    fn wait(&self) -> Result<(), gpu::Error> {
        // SAFETY: the stream is live.
        Ok(unsafe { call!(cuStreamSynchronize(self.stream)) }?)
    }

    fn event(self: Rc<Self>, waiting: Waiting) -> Result<Box<dyn Event>, gpu::Error> {
        let waiting = match waiting {
            Waiting::Asleep => sys::CUevent_flags::CU_EVENT_BLOCKING_SYNC,
            Waiting::Spinning => sys::CUevent_flags::CU_EVENT_DEFAULT,
        };
        let flags = sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32 | waiting as u32;
        let mut handle = null_mut();
        // SAFETY: the pointer is to a live value.
        unsafe { call!(cuEventCreate(&mut handle, flags)) }?;
        Ok(Box::new(Owned {
            handle,
            context: self,
            destroy: sys::cuEventDestroy_v2,
        }))
    }

    fn begin_capture(&self) -> Result<(), gpu::Error> {
        let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
        // SAFETY: the stream is live.
        Ok(unsafe { call!(cuStreamBeginCapture_v2(self.stream, mode)) }?)
    }

    fn end_capture(self: Rc<Self>) -> Result<Box<dyn Graph>, gpu::Error> {
        let (mut recorded, mut handle) = (null_mut(), null_mut());
        // SAFETY: the stream is live, and each pointer is to a live value.
        unsafe {
            let made = call!(cuStreamEndCapture(self.stream, &mut recorded))
                .and_then(|()| call!(cuGraphInstantiateWithFlags(&mut handle, recorded, 0)));
            if !recorded.is_null() {
                let _ = sys::cuGraphDestroy(recorded);
            }
            made?;
        }
        Ok(Box::new(Owned {
            handle,
            context: self,
            destroy: sys::cuGraphExecDestroy,
        }))
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: all that was made in it held a reference to it, and so has gone.
        let _ = unsafe { sys::cuCtxDestroy_v2(self.handle) };
    }
}

/// An event or a graph.
struct Owned<T: Copy> {
    handle: T,
    context: Rc<Context>,
    destroy: unsafe fn(T) -> sys::CUresult,
}

impl Event for Owned<sys::CUevent> {
    fn record(&self) -> Result<(), gpu::Error> {
        // SAFETY: both handles are live.
        Ok(unsafe { call!(cuEventRecord(self.handle, self.context.stream)) }?)
    }

    fn wait(&self) -> Result<(), gpu::Error> {
        // SAFETY: the handle is live.
        Ok(unsafe { call!(cuEventSynchronize(self.handle)) }?)
    }
}

impl Graph for Owned<sys::CUgraphExec> {
    unsafe fn launch(&self) -> Result<(), gpu::Error> {
        // SAFETY: both handles are live, and the caller vouches for the rest.
        Ok(unsafe { call!(cuGraphLaunch(self.handle, self.context.stream)) }?)
    }
}

impl<T: Copy> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: the handle is live, and the driver lets work that uses it finish.
        let _ = unsafe { (self.destroy)(self.handle) };
    }
}
