//! What to tell a user who may not use the socket.

use std::path::Path;

use crate::host::{self, Membership};

pub fn explain(socket: &Path) -> String {
    let group = host::guarding_group(socket);
    let remedy = remedy(&host::group_name(group), Membership::of(group));
    format!(
        "You may not use Pilotlight's socket, {}. {remedy}",
        socket.display()
    )
}

fn remedy(group: &str, membership: Membership) -> String {
    match membership {
        // Joining that one would open much more than the socket.
        Membership::Outside if group == "root" => {
            "It is for the group root. Use sudo, or run the daemon as yourself or as the packaged service.".into()
        }
        Membership::Outside => {
            format!("Join the group {group} (sudo usermod -aG {group} $USER), and log in again.")
        }
        Membership::AtNextLogin => format!(
            "You were added to the group {group} after you logged in. Log in again, or run `newgrp {group}`."
        ),
        Membership::Active => format!(
            "You are in its group, {group}, so a mode is wrong: the group needs rw on the socket, and x on each folder above it."
        ),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_way_of_being_kept_out_has_its_own_remedy() {
        for (group, membership, words) in [
            ("llm", Membership::Outside, "usermod -aG llm"),
            ("root", Membership::Outside, "Use sudo"),
            ("llm", Membership::AtNextLogin, "newgrp llm"),
            ("llm", Membership::Active, "a mode is wrong"),
        ] {
            assert!(remedy(group, membership).contains(words), "{words}");
        }
    }
}
