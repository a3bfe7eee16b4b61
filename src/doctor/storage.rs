//! The state folder: whether it can be written, and how much room its disk has.

use std::io;
use std::path::{Path, PathBuf};

use rustix::fs::Access;
use rustix::io::Errno;

use super::{Patient, Standpoint};
use crate::api::{Bytes, Finding, Subject::Permissions as PERMISSIONS};

/// Below this, even the spool and the list of cards are at risk.
const FULL: u64 = 16 << 20;
/// About what the smallest useful model takes.
const TIGHT: u64 = 1 << 30;

struct Facts {
    folder: PathBuf,
    /// Of the folder, or of the one that it would be made in. Unknown to a visitor.
    writable: Option<io::Result<()>>,
    free: Option<u64>,
}

pub fn examine(patient: &Patient) -> Vec<Finding> {
    let folder = patient.config.state_dir();
    let nearest = folder.ancestors().find(|it| it.exists());
    let nearest = nearest.unwrap_or(Path::new(".")).to_owned();
    let writable = || match nearest.is_dir() {
        true => rustix::fs::access(&nearest, Access::WRITE_OK | Access::EXEC_OK),
        false => Err(Errno::NOTDIR),
    };
    let disk = rustix::fs::statvfs(&nearest).ok();
    judge(Facts {
        writable: (!matches!(patient.standpoint, Standpoint::Visitor))
            .then(|| writable().map_err(Into::into)),
        // Some file systems give zero for every figure.
        free: (disk.filter(|it| it.f_blocks > 0)).map(|it| it.f_bavail.saturating_mul(it.f_frsize)),
        folder,
    })
}

fn judge(facts: Facts) -> Vec<Finding> {
    let folder = facts.folder.display();
    let access = facts.writable.map(|writable| match writable {
        Ok(()) => PERMISSIONS.ok(format!("The state folder, {folder}, can be written.")),
        Err(error) => PERMISSIONS.problem(format!(
            "The state folder, {folder}, cannot be written: {error}. Give it to the daemon's user (under systemd, also list it in ReadWritePaths=), or set state_dir to another."
        )),
    });
    let room = facts.free.map(|free| {
        let room = format!("The disk of {folder} has {} free.", Bytes(free));
        let remedy = "Make room, with `pilotlight rm` for one, or move state_dir.";
        match free {
            ..FULL => PERMISSIONS.problem(format!("{room} {remedy}")),
            FULL..TIGHT => PERMISSIONS.note(format!("{room} Few models fit in that. {remedy}")),
            _ => PERMISSIONS.ok(room),
        }
    });
    access.into_iter().chain(room).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::Level::{Note, Problem};
    use crate::doctor::assert_findings;

    #[test]
    fn a_full_or_closed_folder_is_a_problem_and_a_tight_one_a_note() {
        let facts = |writable, free| Facts {
            folder: "/state".into(),
            writable,
            free: Some(free),
        };
        let closed = Some(Err(Errno::ROFS.into()));
        let wanted = [(Problem, "Read-only"), (Problem, "0 bytes free")];
        assert_findings(&judge(facts(closed, 0)), &wanted);
        assert_findings(&judge(facts(None, 500 << 20)), &[(Note, "500.0 MiB")]);
    }
}
