//! One client's connection.

use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;

use tokio::io::{AsyncBufRead, AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader, Interest};
use tokio::net::UnixStream;
use tokio::net::unix::OwnedWriteHalf;
use tokio::sync::{Mutex, oneshot};
use tokio::task::JoinSet;

use crate::actors::{Client, Engine, Events};
use crate::api::{Envelope, Event, MAX_REQUEST_BYTES, Purpose, Reply, Request, RequestId};

/// With this many requests unanswered, a connection is not read from, which bounds what a client
/// that does not read can make the daemon hold.
const MAX_UNANSWERED: usize = 256;
/// A line is kept up to here, which is enough to show that it is too long.
const LINE_LIMIT: u64 = MAX_REQUEST_BYTES as u64 + 1024;

type Writer = Arc<Mutex<OwnedWriteHalf>>;

/// Returns when the client has closed the connection, or has stopped sending and has its answers.
pub async fn serve(engine: Engine, client: Client, stream: UnixStream) {
    let watched = stream
        .as_fd()
        .try_clone_to_owned()
        .and_then(|socket| UnixStream::from_std(socket.into()));
    match watched {
        // Dropping the conversation cancels its requests.
        Ok(watched) => tokio::select! {
            () = converse(engine, client, stream) => {}
            _ = hung_up(&watched) => {}
        },
        Err(error) => log::warn!("A connection was dropped: {error}."),
    }
}

/// The end of input means only that the client has closed its sending half. Closing both shows as a
/// hang-up, even while nothing is being written.
///
/// `socket` is a second handle, so that the real writer's readiness is left alone.
async fn hung_up(socket: &UnixStream) -> io::Result<()> {
    while !socket.ready(Interest::WRITABLE).await?.is_write_closed() {
        // Saying that a write would block makes tokio wait for the next change.
        let _ = socket.try_io(Interest::WRITABLE, || {
            Err::<(), _>(io::ErrorKind::WouldBlock.into())
        });
    }
    Ok(())
}

async fn converse(engine: Engine, client: Client, stream: UnixStream) {
    let (reader, writer) = stream.into_split();
    let (mut reader, writer) = (BufReader::new(reader), Arc::new(Mutex::new(writer)));
    let mut answers = JoinSet::new();
    let mut last_unnamed = None;
    loop {
        while answers.try_join_next().is_some() {}
        if answers.len() >= MAX_UNANSWERED {
            answers.join_next().await;
        }
        let line = tokio::select! {
            line = read_line(&mut reader) => line,
            () = engine.stopping() => break,
        };
        let Ok(Some(line)) = line else { break };
        let Some(Envelope {
            id,
            plain,
            mut request,
            ..
        }) = Envelope::parse(&line)
        else {
            continue;
        };
        if let Ok(Request::Work(work)) = &mut request
            && let Purpose::Generate(settings) = &mut work.purpose
        {
            settings.stream |= plain;
        }

        // Only their order tells the answers to requests without an id apart. A status is known by
        // its kind, and must not wait.
        let (finished, next_turn) = oneshot::channel::<()>();
        let in_order = id.is_none() && !matches!(request, Ok(Request::Status));
        let turn = in_order.then(|| last_unnamed.replace(next_turn)).flatten();
        let (events, writer) = (
            engine.submit(client, id.as_ref(), request),
            Arc::clone(&writer),
        );
        answers.spawn(async move {
            if let Some(turn) = turn {
                let _ = turn.await;
            }
            // A client that cannot be written to has hung up.
            let _ = write_events(events, id, plain, &writer).await;
            drop(finished);
        });
    }
    while answers.join_next().await.is_some() {}
}

/// The next line, or nothing at the end. What is past [`LINE_LIMIT`] is skipped.
async fn read_line(reader: &mut (impl AsyncBufRead + Unpin)) -> io::Result<Option<Vec<u8>>> {
    let mut line = Vec::new();
    let mut cut = reader.take(LINE_LIMIT).read_until(b'\n', &mut line).await? as u64 == LINE_LIMIT
        && !line.ends_with(b"\n");
    while cut {
        let mut skipped = Vec::new();
        cut = reader.take(1 << 16).read_until(b'\n', &mut skipped).await? > 0
            && !skipped.ends_with(b"\n");
    }
    Ok((!line.is_empty()).then_some(line))
}

async fn write_events(
    mut events: Events,
    id: Option<RequestId>,
    plain: bool,
    writer: &Writer,
) -> io::Result<()> {
    let mut begun = false;
    while let Some(event) = events.next().await {
        let text = match event {
            Event::Delta { text } if plain => text,
            Event::Done(done) if plain => done.notes.iter().fold("\n".to_owned(), |text, note| {
                format!("{text}note: {note}\n")
            }),
            Event::Error(error) if plain => {
                format!("{}error: {error}\n", if begun { "\n" } else { "" })
            }
            event => {
                Reply {
                    id: id.clone(),
                    event,
                }
                .to_json()
                    + "\n"
            }
        };
        writer.lock().await.write_all(text.as_bytes()).await?;
        begun = true;
    }
    Ok(())
}
