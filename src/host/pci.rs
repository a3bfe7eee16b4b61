//! Display devices as the PCI bus shows them, with or without a driver.

use std::path::Path;

use pilotlight_kernels::gpu::Kind;

use super::device_file::{Bar, bar};
use super::root::Root;

const DEVICES: &str = "/sys/bus/pci/devices";
const DISPLAY_CLASS: u32 = 0x03;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Vendor(pub u32);

#[derive(Clone, Debug, Default, PartialEq)]
pub struct PciCard {
    pub address: String,
    pub vendor: Vendor,
    /// The maker's number for the chip and its board.
    pub model: u32,
    /// The kernel module that has it.
    pub driver: Option<String>,
    /// The file that Mesa reaches it by, if something keeps this process from that.
    pub barred: Option<(String, Bar)>,
    /// The bytes that amdgpu says are its own. For an integrated GPU the firmware sets them aside.
    pub own_memory: u64,
}

impl Vendor {
    pub const NVIDIA: Self = Self(0x10de);
    pub const AMD: Self = Self(0x1002);
    pub const INTEL: Self = Self(0x8086);

    pub fn name(self) -> String {
        match self {
            Self::NVIDIA => "NVIDIA".into(),
            Self::AMD => "AMD".into(),
            Self::INTEL => "Intel".into(),
            Self(0x1a03) => "ASPEED".into(),
            Self(0x102b) => "Matrox".into(),
            Self(other) => format!("vendor {other:04x}"),
        }
    }
}

impl PciCard {
    /// For AMD's and Intel's. A card that is too old to be missed counts as integrated.
    pub fn kind(&self) -> Kind {
        match (self.vendor, self.model) {
            // Vega, and Polaris.
            (Vendor::AMD, 0x66a0..=0x66af | 0x6860..=0x687f)
            | (Vendor::AMD, 0x67c0..=0x67ff | 0x6980..=0x699f | 0x6fdf)
            // Fiji and every Navi, between which lie the Instincts.
            | (Vendor::AMD, 0x7300..=0x7362 | 0x73a0..=0x73ff | 0x7420..=0x749f | 0x7550..=0x759f)
            // DG1, Alchemist and Battlemage.
            | (Vendor::INTEL, 0x4905..=0x4909 | 0x5690..=0x56cf | 0xe200..=0xe2ff) => Kind::Discrete,
            _ => Kind::Integrated,
        }
    }

    pub fn is_lent(&self) -> bool {
        matches!(
            self.driver.as_deref(),
            Some("vfio-pci" | "pci-stub" | "pciback")
        )
    }
}

/// In the order of their addresses.
pub fn displays() -> Vec<PciCard> {
    read_from(&Root::system())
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
        let folder = Path::new(DEVICES).join(&address);
        if number(root, &address, "class")? >> 16 != DISPLAY_CLASS {
            return None;
        }
        let event = root.text(folder.join("uevent")).unwrap_or_default();
        let driver = event.lines().find_map(|line| line.strip_prefix("DRIVER="));
        let mut nodes = root.names(folder.join("drm")).into_iter();
        let node = nodes.find(|name| name.starts_with("renderD"));
        let node = node.map(|name| format!("/dev/dri/{name}"));
        Some(PciCard {
            vendor: Vendor(number(root, &address, "vendor")?),
            model: number(root, &address, "device")?,
            driver: driver.map(str::to_owned),
            barred: node.and_then(|file| bar(root, &file).map(|bar| (file, bar))),
            own_memory: root.number(folder.join("mem_info_vram_total")).unwrap_or(0),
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
    fn a_card_is_found_with_its_render_node_but_not_its_audio() {
        let mut machine = FakeRoot::empty();
        for (address, vendor, class) in [
            ("0000:01:00.0", "0x1002", "0x030000"),
            ("0000:01:00.1", "0x1002", "0x040300"),
        ] {
            let path = |file| format!("{DEVICES}/{address}/{file}");
            machine = machine
                .with(&path("vendor"), vendor)
                .with(&path("class"), class)
                .with(&path("device"), "0x73bf")
                .with(&path("drm/card1/dev"), "226:1")
                .with(&path("drm/renderD129/dev"), "226:129")
                .with(&path("mem_info_vram_total"), "17163091968")
                .with(&path("uevent"), "DRIVER=amdgpu\nPCI_CLASS=30000");
        }
        let expected = PciCard {
            address: "0000:01:00.0".into(),
            vendor: Vendor::AMD,
            model: 0x73bf,
            driver: Some("amdgpu".into()),
            barred: Some(("/dev/dri/renderD129".into(), Bar::Absent)),
            own_memory: 17_163_091_968,
        };
        assert_eq!(read_from(&machine.root), [expected]);
        let machine = machine.with("/dev/dri/renderD129", "");
        assert_eq!(read_from(&machine.root)[0].barred, None);
        assert_eq!(read_from(&FakeRoot::empty().root), []);
    }
}
