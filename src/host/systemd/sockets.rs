//! The sockets of a socket unit. They are systemd's, which keeps them open between daemons.

use std::io;
use std::net::TcpListener;
use std::os::fd::{FromRawFd, OwnedFd};
use std::os::unix::net::UnixListener;
use std::sync::OnceLock;

use rustix::net::{AddressFamily, SocketType, sockopt};

static UNIX: OnceLock<UnixListener> = OnceLock::new();
static TCP: OnceLock<TcpListener> = OnceLock::new();

#[derive(Debug, thiserror::Error)]
#[error(
    "The sockets that systemd passed cannot be used: {0}. Give pilotlight.socket one ListenStream= with a path, at most one with a port, and Accept=no."
)]
pub struct UnusableSockets(#[from] io::Error);

/// Also keeps them from children.
///
/// # Safety
///
/// Call it once, before anything has taken over or closed an inherited descriptor.
pub unsafe fn take_sockets() -> Result<(), UnusableSockets> {
    for descriptor in sd_notify::listen_fds()? {
        // SAFETY: `listen_fds` has found it open, and by the contract nothing else owns it.
        keep(unsafe { OwnedFd::from_raw_fd(descriptor) })?;
    }
    Ok(())
}

fn keep(socket: OwnedFd) -> io::Result<()> {
    if sockopt::socket_type(&socket)? != SocketType::STREAM || !sockopt::socket_acceptconn(&socket)?
    {
        return Err(io::Error::other("one does not listen for streams"));
    }
    rustix::io::ioctl_fionbio(&socket, true)?;
    let is_first = match sockopt::socket_domain(&socket)? {
        AddressFamily::UNIX => UNIX.set(socket.into()).is_ok(),
        AddressFamily::INET | AddressFamily::INET6 => TCP.set(socket.into()).is_ok(),
        _ => return Err(io::Error::other("one is neither a path nor a TCP port")),
    };
    match is_first {
        true => Ok(()),
        false => Err(io::Error::other("there are two of one kind")),
    }
}

pub fn unix_socket() -> Option<&'static UnixListener> {
    UNIX.get()
}

pub fn tcp_socket() -> Option<&'static TcpListener> {
    TCP.get()
}
