//! Claiming the socket's path, and giving it back.

use std::fs::{self, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use tokio::net::{UnixListener, UnixStream};

use crate::config::Config;
use crate::host::systemd;

/// The owner and the group may connect.
const MODE: u32 = 0o660;

pub struct Listener {
    socket: UnixListener,
    path: PathBuf,
    /// Of the file to remove at the end. A socket of systemd's stays.
    inode: Option<u64>,
}

#[derive(Debug, thiserror::Error)]
pub enum ListenError {
    #[error("Another Pilotlight is serving on {}. Stop it, or choose another path with --socket.", .0.display())]
    Taken(PathBuf),
    #[error("{} exists and is not a socket. Move it, or choose another path with --socket.", .0.display())]
    NotASocket(PathBuf),
    #[error("The socket {} cannot be opened: {}. Choose another path with --socket.", .0.display(), .1)]
    Io(PathBuf, io::Error),
}

impl Listener {
    /// The socket that systemd has passed, or else one at the configured path.
    pub fn for_config(config: &Config) -> Result<Self, ListenError> {
        let configured = config.socket_paths().swap_remove(0);
        let Some(passed) = systemd::unix_socket() else {
            return Self::open(&configured);
        };
        let listener = Self::adopt(passed).map_err(|error| ListenError::Io(configured, error))?;
        if (config.socket.path.as_ref()).is_some_and(|path| *path != listener.path) {
            log::warn!(
                "socket.path is ignored, since systemd has passed the socket {}. Change ListenStream= in pilotlight.socket instead.",
                listener.path.display()
            );
        }
        Ok(listener)
    }

    fn adopt(passed: &std::os::unix::net::UnixListener) -> io::Result<Self> {
        let address = passed.local_addr()?;
        let path = address.as_pathname();
        Ok(Self {
            socket: UnixListener::from_std(passed.try_clone()?)?,
            path: path.unwrap_or(Path::new("an abstract socket")).to_owned(),
            inode: None,
        })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Replaces a socket that a dead daemon left behind, and nothing else.
    fn open(path: &Path) -> Result<Self, ListenError> {
        let failed = |error| ListenError::Io(path.to_owned(), error);
        if let Ok(found) = path.symlink_metadata() {
            if !found.file_type().is_socket() {
                return Err(ListenError::NotASocket(path.to_owned()));
            }
            match std::os::unix::net::UnixStream::connect(path) {
                Ok(_) => return Err(ListenError::Taken(path.to_owned())),
                Err(error) if error.kind() == ErrorKind::ConnectionRefused => {
                    fs::remove_file(path).map_err(failed)?
                }
                Err(error) => return Err(failed(error)),
            }
        }
        Self::bind(path).map_err(failed)
    }

    fn bind(path: &Path) -> io::Result<Self> {
        if let Some(folder) = path.parent() {
            fs::create_dir_all(folder)?;
        }
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let socket =
            rustix::net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
        rustix::net::bind(&socket, &SocketAddrUnix::new(path)?)?;
        // Before listening, so that nobody can connect under the umask's permissions.
        fs::set_permissions(path, Permissions::from_mode(MODE))?;
        rustix::net::listen(&socket, i32::MAX)?;
        Ok(Self {
            socket: UnixListener::from_std(socket.into())?,
            path: path.to_owned(),
            inode: Some(path.metadata()?.ino()),
        })
    }

    pub(super) async fn accept(&self) -> io::Result<UnixStream> {
        Ok(self.socket.accept().await?.0)
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        // The path may belong to a successor by now. One that stays behind is replaced at the next start.
        if self
            .path
            .metadata()
            .is_ok_and(|found| Some(found.ino()) == self.inode)
        {
            let _ = fs::remove_file(&self.path);
        }
    }
}
