//! NVIDIA's driver, and its device files.

use super::Patient;
use crate::actors::discovery;
use crate::api::{Finding, Subject};
use crate::host::NvidiaDriver;
use crate::policy::{barred, mismatch};

pub fn examine(patient: &Patient) -> Vec<Finding> {
    let all_hidden = matches!(discovery::mask().as_deref(), Some("" | "-1"));
    if all_hidden || patient.config.devices.cpu_only() {
        return vec![
            Subject::Driver.ok("NVIDIA's is not needed, since no card may be used through CUDA."),
        ];
    }
    judge(NvidiaDriver::read())
}

/// What keeps a card from working is a problem under that card's name.
fn judge(driver: Option<NvidiaDriver>) -> Vec<Finding> {
    let Some(driver) = driver else {
        return vec![Subject::Driver.ok("NVIDIA's kernel module is not loaded.")];
    };
    let version = driver.module.as_deref().unwrap_or("of an unknown version");
    let mut findings = vec![match mismatch(&driver) {
        // Workers that run have the old library, so nothing else shows this before it is too late.
        Some(cause) => Subject::Driver.problem(format!("No new GPU worker can start: {cause}.")),
        None => Subject::Driver.ok(format!("NVIDIA's kernel module {version} is loaded.")),
    }];
    let cause = barred(&driver).map(|cause| format!("A card may be out of reach: {cause}."));
    findings.extend(cause.map(|cause| Subject::Permissions.note(cause)));
    findings
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::Level::{Note, Problem};
    use crate::doctor::assert_findings;
    use crate::host::Bar;

    #[test]
    fn an_upgrade_without_a_reboot_and_a_barred_file_are_found() {
        let driver = NvidiaDriver {
            module: Some("535.1".into()),
            library: Some("550.2".into()),
            barred: vec![("/dev/nvidia0".into(), Bar::Sandbox)],
            ..NvidiaDriver::default()
        };
        let wanted = [(Problem, "reboot"), (Note, "DeviceAllow=")];
        assert_findings(&judge(Some(driver)), &wanted);
    }
}
