//! What a pull tells its caller on the way.

use std::fmt;

pub(super) use crate::api::Task;

#[derive(Clone, Copy, Debug)]
pub enum Progress<'a> {
    /// A sentence for the user: a retry, a wait, or something that the conversion changed.
    Note(&'a str),
    /// `done` of `total` bytes. This comes often, and starts above zero when a download resumes.
    Working {
        task: Task,
        file: &'a str,
        done: u64,
        total: u64,
    },
}

pub(super) type Report<'a> = &'a mut dyn FnMut(Progress);

impl Task {
    pub(super) fn at(self, file: &str, done: u64, total: u64) -> Progress<'_> {
        Progress::Working {
            task: self,
            file,
            done,
            total,
        }
    }
}

impl fmt::Display for Task {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Checking => "Checking",
            Self::Downloading => "Downloading",
            Self::Converting => "Converting",
        })
    }
}
