//! Finds how much memory this process may use, from Linux's files.

use std::path::{Path, PathBuf};

/// The machine's memory. `read` gives a file's text, or none if it can't be read.
pub(super) fn machine_bytes(read: impl Fn(&Path) -> String) -> Option<u64> {
    let text = read("/proc/meminfo".as_ref());
    let total = text.lines().find_map(|line| line.strip_prefix("MemTotal:")?.strip_suffix("kB"))?;
    total.trim().parse::<u64>().ok()?.checked_mul(1024)
}

/// The lowest limit on this process's cgroup and those above it, under cgroup v1 or v2.
pub(super) fn limit_bytes(read: impl Fn(&Path) -> String) -> Option<u64> {
    let (groups, mounts) =
        (read("/proc/self/cgroup".as_ref()), read("/proc/self/mountinfo".as_ref()));
    let mut limits = Vec::new();
    for mount in mounts.lines().filter_map(Mount::parse) {
        let Some(own) = groups.lines().find_map(|line| mount.directory_of(line)) else { continue };
        for directory in own.ancestors().take_while(|it| it.starts_with(mount.point)) {
            // An unlimited one holds "max", which is no number.
            for file in ["memory.max", "memory.high", "memory.limit_in_bytes"] {
                limits.extend(read(&directory.join(file)).trim().parse::<u64>());
            }
        }
        // Under v1, this also covers the cgroups that a container is not shown.
        let stat = read(&own.join("memory.stat"));
        let inherited = stat.lines().find_map(|it| it.strip_prefix("hierarchical_memory_limit "));
        limits.extend(inherited.and_then(|text| text.parse::<u64>().ok()));
    }
    limits.into_iter().min()
}

/// A mounted hierarchy that may have the memory controller.
struct Mount<'a> {
    /// The cgroup that is at `point`.
    root: &'a str,
    point: &'a str,
    is_v2: bool,
}

impl<'a> Mount<'a> {
    /// From a line of `mountinfo`.
    fn parse(line: &'a str) -> Option<Self> {
        let (place, kind) = line.split_once(" - ")?;
        let (mut place, mut kind) = (place.split(' ').skip(3), kind.split(' '));
        let (root, point) = (place.next()?, place.next()?);
        let (file_system, options) = (kind.next()?, kind.nth(1)?);
        let is_v2 = file_system == "cgroup2";
        (is_v2 || file_system == "cgroup" && has_memory(options)).then_some(Self {
            root,
            point,
            is_v2,
        })
    }

    /// Where the cgroup is that a line of `/proc/self/cgroup` names, if that is in this mount.
    fn directory_of(&self, line: &str) -> Option<PathBuf> {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        let is_here = if self.is_v2 { controllers.is_empty() } else { has_memory(controllers) };
        let below = Path::new(path).strip_prefix(self.root).ok().filter(|_| is_here)?;
        Some(Path::new(self.point).join(below))
    }
}

fn has_memory(list: &str) -> bool {
    list.split(',').any(|item| item == "memory")
}

#[cfg(test)]
mod tests {
    use super::*;

    const V2: &str = "30 23 0:26 / /cg rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate";

    fn limit(groups: &str, mounts: &str, files: &[(&str, &str)]) -> Option<u64> {
        let proc = [("/proc/self/cgroup", groups), ("/proc/self/mountinfo", mounts)];
        limit_bytes(|path| {
            let file = proc.iter().chain(files).find(|(name, _)| path == Path::new(name));
            file.map(|(_, text)| format!("{text}\n")).unwrap_or_default()
        })
    }

    #[test]
    fn under_v2_the_lowest_limit_of_all_enclosing_cgroups_counts() {
        assert_eq!(limit("0::/", V2, &[("/cg/memory.max", "256")]), Some(256));
        assert_eq!(limit("0::/", V2, &[("/cg/memory.max", "max")]), None);
        let files = [
            ("/memory.max", "1"),
            ("/cg/other/memory.max", "2"),
            ("/cg/pod/memory.max", "300"),
            ("/cg/pod/a:b/memory.max", "400"),
            ("/cg/pod/slow/memory.high", "200"),
        ];
        assert_eq!(limit("0::/pod/a:b", V2, &files), Some(300));
        assert_eq!(limit("0::/pod/slow", V2, &files), Some(200));
    }

    #[test]
    fn under_v1_a_container_sees_its_own_cgroup_as_the_mount() {
        let groups = "5:cpu:/docker/c\n4:memory:/docker/c\n0::/";
        let mounts = "37 36 0:33 /docker/c /cg/cpu rw - cgroup cgroup rw,cpu\n\
                      40 36 0:36 /docker/c /cg/memory rw - cgroup cgroup rw,memory\n\
                      46 36 0:42 / /cg/unified rw - cgroup2 cgroup2 rw";
        let own = ("/cg/memory/memory.limit_in_bytes", "500");
        assert_eq!(limit(groups, mounts, &[own]), Some(500));
        let pods = ("/cg/memory/memory.stat", "rss 1\nhierarchical_memory_limit 256");
        assert_eq!(limit(groups, mounts, &[own, pods]), Some(256));
    }

    #[test]
    fn files_that_are_missing_or_cut_short_give_no_limit() {
        for cut in 0..V2.len() {
            assert_eq!(limit("0:", &V2[..cut], &[("/cg/memory.max", "256")]), None);
            assert_eq!(limit("0::/", &V2[..cut], &[("/cg/memory.max", "")]), None);
        }
        assert_eq!(machine_bytes(|_| String::new()), None);
        assert_eq!(machine_bytes(|_| "MemTotal:   2 kB\nMemFree: 1 kB\n".into()), Some(2048));
    }
}
