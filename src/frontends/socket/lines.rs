//! Cutting a client's bytes into requests.

use std::io;

use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, BufReader};

use crate::api::MAX_REQUEST_BYTES;

/// A request is kept up to here, which is enough to show that it is too long.
const KEPT: usize = MAX_REQUEST_BYTES + 1;

/// The next line, or nothing at the end.
///
/// A file of indented JSON is one request too, or each of its lines would be run as a prompt. It is
/// known by a lone brace with more already behind it, and ends at a line that starts with a brace.
pub async fn read_request(
    reader: &mut BufReader<impl AsyncRead + Unpin>,
) -> io::Result<Option<Vec<u8>>> {
    let mut request = Vec::new();
    append_line(reader, &mut request).await?;
    let opening = request
        .strip_prefix("\u{feff}".as_bytes())
        .unwrap_or(&request);
    if opening.trim_ascii() == b"{" && matches!(reader.buffer().first(), Some(b' ' | b'\t' | b'"'))
    {
        while append_line(reader, &mut request)
            .await?
            .is_some_and(|first| first != b'}')
        {}
    }
    Ok((!request.is_empty()).then_some(request))
}

/// Reads a line, keeps as much as there is room for, and gives its first byte.
async fn append_line(
    reader: &mut BufReader<impl AsyncRead + Unpin>,
    request: &mut Vec<u8>,
) -> io::Result<Option<u8>> {
    let mut first = None;
    loop {
        let mut part = Vec::new();
        reader.take(1 << 16).read_until(b'\n', &mut part).await?;
        first = first.or(part.first().copied());
        request.extend_from_slice(&part[..part.len().min(KEPT - request.len())]);
        if part.last().is_none_or(|last| *last == b'\n') {
            return Ok(first);
        }
    }
}
