//! What a worker, its driver or its wrapper prints, on its way to the log.

use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::process::ChildStderr;

use crate::api::DeviceId;

/// A longer line is logged in parts.
const MAX_LINE_BYTES: u64 = 4096;

/// The worker that looks for GPUs has no device.
pub async fn relay(stderr: ChildStderr, device: Option<DeviceId>) {
    let field = device.map(|id| id.to_string()).unwrap_or_default();
    let whose = device.map_or("the search for GPUs", |_| &field);
    let mut reader = BufReader::new(stderr);
    loop {
        let mut line = Vec::new();
        let mut part = (&mut reader).take(MAX_LINE_BYTES);
        let Ok(1..) = part.read_until(b'\n', &mut line).await else {
            return;
        };
        let line = String::from_utf8_lossy(line.trim_ascii()).replace(char::is_control, " ");
        if !line.is_empty() {
            log::warn!(device = field.as_str(); "The worker for {whose} says: {line}");
        }
    }
}
