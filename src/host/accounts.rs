//! Users, and the groups that they are in.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustix::process::{getegid, geteuid, getgroups};

use super::root::Root;

/// How this process stands to a group.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Membership {
    Active,
    /// `/etc/group` lists its user, but did not when that user logged in.
    AtNextLogin,
    Outside,
}

impl Membership {
    pub fn of(group: u32) -> Self {
        let mut active = getgroups().into_iter().flatten().chain([getegid()]);
        if active.any(|it| it.as_raw() == group) {
            return Self::Active;
        }
        let groups = Root::system().text("/etc/group").unwrap_or_default();
        match lists(&groups, group, &own_user()) {
            true => Self::AtNextLogin,
            false => Self::Outside,
        }
    }
}

pub fn own_user() -> String {
    user_name(geteuid().as_raw())
}

/// The number, if `/etc/passwd` has no name for it.
pub(super) fn user_name(id: u32) -> String {
    let users = Root::system().text("/etc/passwd").unwrap_or_default();
    column(&users, id, 0).map_or_else(|| id.to_string(), str::to_owned)
}

/// The number, if `/etc/group` has no name for it.
pub fn group_name(id: u32) -> String {
    group_name_in(&Root::system(), id)
}

pub(super) fn group_name_in(root: &Root, id: u32) -> String {
    let groups = root.text("/etc/group").unwrap_or_default();
    column(&groups, id, 0).map_or_else(|| id.to_string(), str::to_owned)
}

/// The group of a file, or of the folder that hides it.
pub fn guarding_group(path: &Path) -> u32 {
    let file = path.ancestors().find_map(|path| path.metadata().ok());
    file.map_or(0, |file| file.gid())
}

fn lists(groups: &str, group: u32, user: &str) -> bool {
    column(groups, group, 3).is_some_and(|members| members.split(',').any(|it| it == user))
}

/// Both files have the id in their third column.
fn column(table: &str, id: u32, index: usize) -> Option<&str> {
    let id = id.to_string();
    let line = table.lines().find(|it| it.split(':').nth(2) == Some(&id))?;
    line.split(':').nth(index)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_member_is_found_by_the_whole_name() {
        let groups = "video:x:44:bo\npilotlight:x:990:anna,cy\n";
        let found = ["anna", "cy", "ann", "bo"].map(|user| lists(groups, 990, user));
        assert_eq!(found, [true, true, false, false]);
    }
}
