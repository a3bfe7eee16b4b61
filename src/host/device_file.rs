//! Whether this process may use a GPU's device file, which is not opened to find out.

use rustix::io::Errno;

use super::root::Root;

/// What keeps a process from a device file.
#[derive(Clone, Debug, PartialEq)]
pub enum Bar {
    Absent,
    /// Its owner and mode.
    Mode {
        group: String,
        admits_group: bool,
    },
    /// The device rules of a service or a container.
    Sandbox,
}

pub(super) fn bar(root: &Root, file: &str) -> Option<Bar> {
    match root.may_use(file).err()? {
        Errno::NOENT => Some(Bar::Absent),
        Errno::PERM => Some(Bar::Sandbox),
        Errno::ACCESS => {
            let (group, mode) = root.group_and_mode(file)?;
            Some(Bar::Mode {
                group: super::accounts::group_name_in(root, group),
                admits_group: mode & 0o060 == 0o060,
            })
        }
        _ => None,
    }
}
