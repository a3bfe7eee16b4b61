//! Who listens on a TCP port, found without connecting to it.

use std::fmt;

use super::accounts::user_name;
use super::root::Root;

const LISTENING: &str = "0A";

pub struct PortHolder {
    pub user: String,
    /// Its name and id. Another user's process does not show its sockets.
    pub process: Option<(String, u32)>,
}

impl PortHolder {
    pub fn of(port: u16) -> Option<Self> {
        let root = Root::system();
        let tables = ["/proc/net/tcp", "/proc/net/tcp6"].map(|table| root.text(table));
        let mut lines = tables.iter().flatten().flat_map(|table| table.lines());
        let (user, inode) = lines.find_map(|line| listener(line, port))?;
        let socket = format!("socket:[{inode}]");
        let process = |pid: String| {
            let (id, folder) = (pid.parse().ok()?, format!("/proc/{pid}/fd"));
            root.names(&folder).into_iter().find(|file| {
                let target = std::fs::read_link(format!("{folder}/{file}"));
                target.is_ok_and(|target| target.as_os_str() == &*socket)
            })?;
            Some((root.text(format!("/proc/{pid}/comm"))?.trim().into(), id))
        };
        Some(Self {
            user: user_name(user),
            process: root.names("/proc").into_iter().find_map(process),
        })
    }

    /// Where the process is hidden, a service is known by the user that is named after it.
    pub fn is(&self, program: &str) -> bool {
        self.process.as_ref().map_or(&self.user, |it| &it.0) == program
    }
}

impl fmt::Display for PortHolder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let user = &self.user;
        match &self.process {
            Some((name, pid)) => write!(f, "{name} (pid {pid}, user {user})"),
            None => write!(f, "a program of the user {user}"),
        }
    }
}

/// `SLOT LOCAL REMOTE STATE QUEUES TIMER RETRIES USER TIMEOUT INODE`, of which this gives two.
fn listener(line: &str, port: u16) -> Option<(u32, &str)> {
    let fields = Vec::from_iter(line.split_whitespace());
    let [_, local, _, LISTENING, _, _, _, user, _, inode, ..] = fields[..] else {
        return None;
    };
    let own = u16::from_str_radix(local.rsplit(':').next()?, 16).ok()?;
    (own == port).then_some((user.parse().ok()?, inode))
}
