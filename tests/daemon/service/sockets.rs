//! Socket activation.

use std::fs::{self, Permissions};
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::fd::OwnedFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::net::{UnixDatagram, UnixListener};
use std::process::{Command, Stdio};

use rustix::process::Signal;

use super::SERVE;
use crate::commands::finish;
use crate::harness::{BINARY, Daemon, Home, Process};
use crate::tiny::Tiny;

fn listen(home: &Home) -> UnixListener {
    fs::create_dir(home.path("pilotlight")).unwrap();
    UnixListener::bind(home.socket()).unwrap()
}

fn any_port() -> TcpListener {
    TcpListener::bind("127.0.0.1:0").unwrap()
}

/// A shell moves the sockets to descriptors 3 and 4, and knows the process id beforehand.
fn activate(home: &Home, first: impl Into<OwnedFd>, second: impl Into<OwnedFd>) -> Command {
    home.write("tiny.gguf", Tiny::reciting("Yes.").bytes());
    let script = r#"LISTEN_PID=$$ LISTEN_FDS=2 exec "$@" 3<&0 4<&1 </dev/null >/dev/null"#;
    let mut command = home.command("sh");
    command.args(["-c", script, "sh", BINARY]).args(SERVE);
    command.stdin(first.into()).stdout(second.into());
    command
}

#[test]
fn passed_sockets_are_served_left_as_they_are_and_kept_from_workers() {
    let home = Home::new();
    let (socket, port) = (listen(&home), any_port());
    fs::set_permissions(home.socket(), Permissions::from_mode(0o600)).unwrap();
    let mut ask = home.command(BINARY);
    ask.args(["ask", "Is it?"]);
    let mut early = Process(
        ask.stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap(),
    );
    let mut note = String::new();
    let mut notes = BufReader::new(early.0.stderr.take().unwrap());
    notes.read_line(&mut note).unwrap();
    assert_eq!(note, "note: Waiting for Pilotlight to start.\n");

    let mut command = activate(
        &home,
        socket.try_clone().unwrap(),
        port.try_clone().unwrap(),
    );
    let private = [
        "NOTIFY_SOCKET",
        "WATCHDOG_USEC",
        "CREDENTIALS_DIRECTORY",
        "HF_TOKEN",
    ];
    command.envs(private.map(|name| (name, home.path("absent"))));
    let mut daemon = Daemon::spawn(home, command);
    let answer = std::io::read_to_string(early.0.stdout.take().unwrap());
    assert_eq!(answer.unwrap(), "Yes.\n");

    let mut web = TcpStream::connect(port.local_addr().unwrap()).unwrap();
    web.write_all(b"GET /api/tags HTTP/1.0\r\n\r\n").unwrap();
    let mut page = String::new();
    web.read_to_string(&mut page).unwrap();
    assert!(page.contains("200 OK") && page.contains("tiny"), "{page}");

    let worker = daemon.worker();
    let environment = fs::read_to_string(format!("/proc/{worker}/environ")).unwrap();
    assert!(environment.contains("HOME="));
    for name in private.iter().chain(&["LISTEN_"]) {
        assert!(!environment.contains(name), "{name}");
    }
    let passed =
        [rustix::fs::fstat(&socket), rustix::fs::fstat(&port)].map(|it| it.unwrap().st_ino);
    for file in fs::read_dir(format!("/proc/{worker}/fd")).unwrap() {
        let file = fs::metadata(file.unwrap().path());
        assert!(!file.is_ok_and(|file| passed.contains(&file.ino())));
    }

    assert!(daemon.stop(Signal::TERM).success());
    assert_eq!(
        daemon.home.socket().metadata().unwrap().mode() & 0o777,
        0o600
    );
}

#[test]
fn sockets_that_cannot_be_served_are_named() {
    let home = Home::new();
    let mut twice = activate(&home, any_port(), any_port());
    let mut datagram = activate(&home, UnixDatagram::unbound().unwrap(), any_port());
    for (command, cause) in [(&mut twice, "two of one kind"), (&mut datagram, "streams")] {
        let (status, _, error) = finish(command);
        assert!(status == 1 && error.contains(cause), "{error}");
    }
}

#[test]
fn a_client_is_told_where_to_look_when_the_daemon_fails_to_start() {
    let home = Home::new();
    let socket = listen(&home);
    std::thread::spawn(move || drop(socket.accept()));
    let (status, _, error) = finish(home.command(BINARY).arg("status"));
    assert!(
        status == 1 && error.contains("systemctl status pilotlight"),
        "{error}"
    );
}
