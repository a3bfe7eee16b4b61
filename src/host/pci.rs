//! NVIDIA cards as the PCI bus shows them, with or without a driver.

use std::path::Path;

use super::root::Root;

const DEVICES: &str = "/sys/bus/pci/devices";
const NVIDIA: u32 = 0x10de;
const DISPLAY_CLASS: u32 = 0x03;

#[derive(Clone, Debug, PartialEq)]
pub struct PciCard {
    pub address: String,
    /// NVIDIA's number for the chip and its board.
    pub model: u32,
    /// The kernel module that has it.
    pub driver: Option<String>,
}

/// In the order of their addresses.
pub fn nvidia_cards() -> Vec<PciCard> {
    read_from(&Root::system())
}

/// The address and the maker of each display device that is not NVIDIA's.
pub fn other_displays() -> Vec<(String, String)> {
    let root = Root::system();
    let display = |address: String| {
        let maker = match display_vendor(&root, &address)? {
            NVIDIA => return None,
            0x1002 => "AMD".into(),
            0x8086 => "Intel".into(),
            0x1a03 => "ASPEED".into(),
            0x102b => "Matrox".into(),
            other => format!("vendor {other:04x}"),
        };
        Some((address, maker))
    };
    root.names(DEVICES)
        .into_iter()
        .filter_map(display)
        .collect()
}

fn display_vendor(root: &Root, address: &str) -> Option<u32> {
    number(root, address, "vendor")
        .filter(|_| number(root, address, "class").is_some_and(|it| it >> 16 == DISPLAY_CLASS))
}

fn number(root: &Root, address: &str, file: &str) -> Option<u32> {
    let text = root.text(Path::new(DEVICES).join(address).join(file))?;
    u32::from_str_radix(text.trim().strip_prefix("0x")?, 16).ok()
}

/// The addresses of the driver's cards that do not answer, which the bus shows as all ones.
pub(super) fn fallen(root: &Root) -> Vec<String> {
    let is_silent = |card: &PciCard| {
        let config = Path::new(DEVICES).join(&card.address).join("config");
        card.driver.as_deref() == Some("nvidia") && root.start(config) == Some([0xff; 4])
    };
    let cards = read_from(root).into_iter();
    cards.filter(is_silent).map(|card| card.address).collect()
}

fn read_from(root: &Root) -> Vec<PciCard> {
    let card = |address: String| {
        let text = |file| root.text(Path::new(DEVICES).join(&address).join(file));
        if display_vendor(root, &address)? != NVIDIA {
            return None;
        }
        let event = text("uevent").unwrap_or_default();
        let driver = event.lines().find_map(|line| line.strip_prefix("DRIVER="));
        Some(PciCard {
            model: number(root, &address, "device")?,
            driver: driver.map(str::to_owned),
            address,
        })
    };
    root.names(DEVICES).into_iter().filter_map(card).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::host::root::FakeRoot;

    #[test]
    fn a_card_whose_configuration_reads_all_ones_has_fallen_off() {
        let mut machine = FakeRoot::empty();
        for (address, config) in [
            ("0000:01:00.0", [0xde, 0x10, 6, 0x1b]),
            ("0000:02:00.0", [0xff; 4]),
        ] {
            let path = |file| format!("{DEVICES}/{address}/{file}");
            machine = machine
                .with(&path("vendor"), "0x10de")
                .with(&path("class"), "0x030000")
                .with(&path("device"), "0x1b06")
                .with(&path("uevent"), "DRIVER=nvidia")
                .with(&path("config"), config);
        }
        assert_eq!(fallen(&machine.root), ["0000:02:00.0"]);
    }

    #[test]
    fn a_card_is_found_but_not_its_audio_or_another_makers_chip() {
        let mut machine = FakeRoot::empty();
        for (address, vendor, class) in [
            ("0000:01:00.0", "0x10de", "0x030000"),
            ("0000:01:00.1", "0x10de", "0x040300"),
            ("0000:05:00.0", "0x1a03", "0x030000"),
        ] {
            let path = |file| format!("{DEVICES}/{address}/{file}");
            machine = machine
                .with(&path("vendor"), vendor)
                .with(&path("class"), class)
                .with(&path("device"), "0x1b06")
                .with(&path("uevent"), "DRIVER=nouveau\nPCI_CLASS=30000");
        }
        let expected = PciCard {
            address: "0000:01:00.0".into(),
            model: 0x1b06,
            driver: Some("nouveau".into()),
        };
        assert_eq!(read_from(&machine.root), [expected]);
        assert_eq!(read_from(&FakeRoot::empty().root), []);
    }
}
