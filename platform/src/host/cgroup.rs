//! The memory limits of this process's cgroup and its ancestors. Exceeding any of them is a kill.

use std::fs::read_to_string;
use std::path::{Path, PathBuf};

use procfs::process::{MountInfo, Process};

use super::field;

/// The names that differ between the two versions of the memory controller.
struct Interface {
    limit: &'static str,
    usage: &'static str,
    /// Keys of `memory.stat`, which cover descendants too.
    anonymous: &'static str,
    reclaimable: &'static [&'static str],
}

const V1: Interface = Interface {
    limit: "memory.limit_in_bytes",
    usage: "memory.usage_in_bytes",
    anonymous: "total_rss",
    reclaimable: &["total_active_file", "total_inactive_file"],
};

const V2: Interface = Interface {
    limit: "memory.max",
    usage: "memory.current",
    anonymous: "anon",
    reclaimable: &["active_file", "inactive_file", "slab_reclaimable"],
};

pub struct Cgroup {
    interface: &'static Interface,
    mount_point: PathBuf,
    folder: PathBuf,
}

/// One cgroup's limit, and what counts against it, from this process or any other beneath it.
pub struct Limit {
    pub bytes: u64,
    unreclaimable_bytes: u64,
    anonymous_bytes: u64,
}

impl Limit {
    /// Drivers differ in whether they charge pinned memory, so `pinned_bytes` always counts.
    pub fn room_bytes(&self, pinned_bytes: u64) -> u64 {
        self.bytes.saturating_sub(self.unreclaimable_bytes.max(self.anonymous_bytes + pinned_bytes))
    }
}

impl Cgroup {
    pub fn of_this_process() -> Option<Self> {
        let process = Process::myself().ok()?;
        let groups = process.cgroups().ok()?.0;
        // Where both versions are mounted, a controller that v1 lists is v1's.
        let v1 = groups.iter().find(|group| group.controllers.iter().any(|name| name == "memory"));
        let group = v1.or(groups.iter().find(|group| group.hierarchy == 0))?;
        let has_controller = |mount: &MountInfo| match v1 {
            Some(_) => mount.fs_type == "cgroup" && mount.super_options.contains_key("memory"),
            None => mount.fs_type == "cgroup2",
        };
        let mount = process.mountinfo().ok()?.into_iter().rfind(has_controller)?;
        let interface = if v1.is_some() { &V1 } else { &V2 };
        Some(Self::new(interface, mount.mount_point, &mount.root, &group.pathname))
    }

    /// A container's mount shows only the part of the tree under `mount_root`.
    fn new(
        interface: &'static Interface,
        mount_point: PathBuf,
        mount_root: &str,
        path: &str,
    ) -> Self {
        let below_root = Path::new(path).strip_prefix(mount_root).unwrap_or(Path::new(""));
        Self { interface, folder: mount_point.join(below_root), mount_point }
    }

    /// The limits under `machine_bytes`, from this cgroup upwards.
    pub fn limits(&self, machine_bytes: u64) -> Vec<Limit> {
        let folders = self.folder.ancestors().take_while(|it| it.starts_with(&self.mount_point));
        folders.filter_map(|folder| self.limit_of(folder, machine_bytes)).collect()
    }

    fn limit_of(&self, folder: &Path, machine_bytes: u64) -> Option<Limit> {
        let number = |file| read_to_string(folder.join(file)).ok()?.trim().parse::<u64>().ok();
        let mut bytes = number(self.interface.limit)?;
        let stat = read_to_string(folder.join("memory.stat")).unwrap_or_default();
        let field = |key| field(&stat, key);
        // v1 also tells of a limit above the mount.
        bytes = bytes.min(field("hierarchical_memory_limit").unwrap_or(u64::MAX));
        if bytes >= machine_bytes {
            return None;
        }
        // v1 does not say how much of its kernel memory is reclaimable. Nearly all is dentries.
        let reclaimable = self.interface.reclaimable.iter().copied().filter_map(field).sum::<u64>()
            + number("memory.kmem.usage_in_bytes").unwrap_or(0);
        Some(Limit {
            bytes,
            unreclaimable_bytes: number(self.interface.usage)
                .unwrap_or(0)
                .saturating_sub(reclaimable),
            anonymous_bytes: field(self.interface.anonymous).unwrap_or(0),
        })
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    const MACHINE_BYTES: u64 = 1 << 20;

    /// A cgroup that is charged for anonymous memory, 100 bytes of page cache and 10 of `/dev/shm`.
    fn make(interface: &Interface, folder: &Path, limit: &str, anonymous: u64) {
        let stat =
            format!("{} {anonymous}\n{} 100\n", interface.anonymous, interface.reclaimable[1]);
        fs::create_dir_all(folder).unwrap();
        fs::write(folder.join(interface.limit), format!("{limit}\n")).unwrap();
        fs::write(folder.join(interface.usage), format!("{}\n", anonymous + 110)).unwrap();
        fs::write(folder.join("memory.stat"), stat).unwrap();
    }

    fn room(cgroup: &Cgroup, pinned_bytes: u64) -> Option<u64> {
        cgroup.limits(MACHINE_BYTES).iter().map(|limit| limit.room_bytes(pinned_bytes)).min()
    }

    #[test]
    fn siblings_count_under_the_limit_of_every_ancestor() {
        for (interface, unlimited) in [(&V1, "9223372036854771712"), (&V2, "max")] {
            let mount = tempfile::tempdir().unwrap();
            let at = |path| mount.path().join(path);
            let own = Cgroup::new(interface, mount.path().into(), "/", "/hub/user/kernel");
            make(interface, &at("hub/user/kernel"), unlimited, 50);
            assert_eq!(room(&own, 0), None);

            make(interface, &at("hub/user/kernel"), "1000", 50);
            make(interface, &at("hub/user"), unlimited, 700);
            assert_eq!(room(&own, 0), Some(940), "the page cache gives way");
            assert_eq!(room(&own, 200), Some(750));

            make(interface, &at("hub"), "5000", 4900);
            assert_eq!(room(&own, 0), Some(90), "the higher limit is the nearer one");
        }
    }

    #[test]
    fn a_container_finds_its_cgroup_at_the_mount_and_heeds_a_limit_above_it() {
        let mount = tempfile::tempdir().unwrap();
        let own = Cgroup::new(&V1, mount.path().into(), "/docker/1f", "/docker/1f");
        make(&V1, mount.path(), "1000", 50);
        assert_eq!(room(&own, 0), Some(940));
        fs::write(mount.path().join("memory.stat"), "hierarchical_memory_limit 500\n").unwrap();
        assert_eq!(room(&own, 0), Some(340));
    }
}
