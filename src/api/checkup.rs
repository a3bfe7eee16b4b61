//! What `doctor` finds: the answer to `{"op": "doctor"}`.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Checkup {
    /// Of the program that answers, as is the user.
    pub version: String,
    pub user: String,
    pub findings: Vec<Finding>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Finding {
    pub subject: Subject,
    pub level: Level,
    pub view: View,
    /// Whole sentences. Those of a problem include its remedy.
    pub message: String,
}

/// In the order of the report.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Subject {
    Service,
    Config,
    Cpu,
    Memory,
    Gpu,
    Driver,
    Permissions,
    Models,
    Ports,
    Broker,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Level {
    Ok,
    Note,
    Problem,
}

/// Whose user, config and limits a finding was made with.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum View {
    Command,
    Service,
}

impl Subject {
    pub fn ok(self, message: impl ToString) -> Finding {
        self.finding(Level::Ok, message)
    }

    pub fn note(self, message: impl ToString) -> Finding {
        self.finding(Level::Note, message)
    }

    pub fn problem(self, message: impl ToString) -> Finding {
        self.finding(Level::Problem, message)
    }

    pub fn finding(self, level: Level, message: impl ToString) -> Finding {
        Finding {
            subject: self,
            level,
            view: View::Command,
            message: message.to_string(),
        }
    }
}
