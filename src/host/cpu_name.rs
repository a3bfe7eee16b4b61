//! The processor's name, for people to read.

use super::root::Root;

/// The marketing name on x86. On Arm, the kinds of core, or failing that the board.
pub fn cpu_name() -> String {
    read_from(&Root::system())
}

fn read_from(root: &Root) -> String {
    let cpuinfo = root.text("/proc/cpuinfo").unwrap_or_default();
    // Arm comes first: where it has a `model name` at all, that says only "ARMv8 Processor".
    arm_cores(&cpuinfo)
        .or_else(|| values(&cpuinfo, "model name").next().and_then(tidy))
        .or_else(|| tidy(&root.text("/sys/firmware/devicetree/base/model")?))
        .unwrap_or_else(|| format!("{} CPU", std::env::consts::ARCH))
}

fn values<'a>(cpuinfo: &'a str, key: &'a str) -> impl Iterator<Item = &'a str> {
    cpuinfo
        .lines()
        .filter_map(|line| line.split_once(':'))
        .filter(move |(name, _)| name.trim() == key)
        .map(|(_, value)| value.trim())
}

/// Brand strings are padded with spaces, and a device tree's strings end in NUL.
fn tidy(name: &str) -> Option<String> {
    let words: Vec<_> = name
        .trim_end_matches(['\0', '\n'])
        .split_whitespace()
        .collect();
    (!words.is_empty()).then(|| words.join(" "))
}

/// `None` unless every core is a known design of Arm's own.
fn arm_cores(cpuinfo: &str) -> Option<String> {
    const ARM_LIMITED: &str = "0x41";
    let mut kinds = Vec::new();
    for (maker, part) in values(cpuinfo, "CPU implementer").zip(values(cpuinfo, "CPU part")) {
        let kind = arm_core(part).filter(|_| maker == ARM_LIMITED)?;
        if !kinds.contains(&kind) {
            kinds.push(kind);
        }
    }
    (!kinds.is_empty()).then(|| format!("Arm {}", kinds.join(" + ")))
}

/// The part numbers of the cores in common boards and servers.
fn arm_core(part: &str) -> Option<&'static str> {
    Some(match part {
        "0xd03" => "Cortex-A53",
        "0xd05" => "Cortex-A55",
        "0xd07" => "Cortex-A57",
        "0xd08" => "Cortex-A72",
        "0xd09" => "Cortex-A73",
        "0xd0b" => "Cortex-A76",
        "0xd0c" => "Neoverse-N1",
        "0xd40" => "Neoverse-V1",
        "0xd41" => "Cortex-A78",
        "0xd42" => "Cortex-A78AE",
        "0xd49" => "Neoverse-N2",
        "0xd4f" => "Neoverse-V2",
        "0xd80" => "Cortex-A520",
        "0xd81" => "Cortex-A720",
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::host::root::FakeRoot;

    fn arm(maker: &str, parts: &[&str]) -> FakeRoot {
        let core = |part| format!("CPU implementer\t: {maker}\nCPU part\t: {part}\n\n");
        FakeRoot::empty().with("/proc/cpuinfo", parts.iter().map(core).collect::<String>())
    }

    #[test]
    fn x86_gives_its_brand_without_the_padding() {
        let cpuinfo = "model\t\t: 45\nmodel name\t:  Intel(R) Xeon(R) CPU      X5670";
        let machine = FakeRoot::empty().with("/proc/cpuinfo", cpuinfo);
        assert_eq!(read_from(&machine.root), "Intel(R) Xeon(R) CPU X5670");
    }

    #[test]
    fn arm_names_each_kind_of_core_once() {
        let machine = arm("0x41", &["0xd05", "0xd05", "0xd0b", "0xd0b"]);
        assert_eq!(read_from(&machine.root), "Arm Cortex-A55 + Cortex-A76");
    }

    #[test]
    fn an_unknown_core_is_named_by_its_board() {
        let machine =
            arm("0x61", &["0xd05"]).with("/sys/firmware/devicetree/base/model", "Some Board\0");
        assert_eq!(read_from(&machine.root), "Some Board");
    }
}
