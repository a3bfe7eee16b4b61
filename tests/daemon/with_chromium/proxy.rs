//! A reverse proxy that serves a daemon under a sub-path, and can be pointed at another.

use std::io::{self, BufRead, BufReader, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;

const PREFIX: &str = "/home/llm/";

pub struct Proxy {
    pub url: String,
    pub upstream: Arc<Mutex<Option<SocketAddr>>>,
}

impl Proxy {
    pub fn before(daemon: SocketAddr) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let proxy = Self {
            url: format!("http://{}{PREFIX}", listener.local_addr().unwrap()),
            upstream: Arc::new(Mutex::new(Some(daemon))),
        };
        let upstream = Arc::clone(&proxy.upstream);
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let upstream = Arc::clone(&upstream);
                thread::spawn(move || pass_on(client, &upstream));
            }
        });
        proxy
    }
}

/// One request for each connection.
fn pass_on(mut client: TcpStream, upstream: &Mutex<Option<SocketAddr>>) -> io::Result<()> {
    let (mut request, mut head) = (BufReader::new(client.try_clone()?), String::new());
    while !head.ends_with("\r\n\r\n") {
        if request.read_line(&mut head)? == 0 {
            return Ok(());
        }
    }
    let is_ours = head.lines().next().is_some_and(|it| it.contains(PREFIX));
    let upstream = upstream.lock().unwrap().filter(|_| is_ours);
    let Some(upstream) = upstream else {
        return client.write_all(b"HTTP/1.1 502 Bad Gateway\r\nConnection: close\r\n\r\n");
    };
    let head = head.replacen(PREFIX, "/", 1);
    let head = head.replace("Connection: keep-alive", "Connection: close");
    let mut daemon = TcpStream::connect(upstream)?;
    daemon.write_all(head.as_bytes())?;
    let mut onward = daemon.try_clone()?;
    thread::spawn(move || {
        let _ = io::copy(&mut request, &mut onward);
        onward.shutdown(Shutdown::Both)
    });
    let _ = io::copy(&mut daemon, &mut client);
    client.shutdown(Shutdown::Both)
}
