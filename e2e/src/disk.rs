//! An ext4 file system of the test's own, and the ways in which a disk fails.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use rustix::fs::{FallocateFlags, fallocate, major, minor, syncfs};
use rustix::io::Errno;
use rustix::ioctl::{Opcode, Setter, ioctl, opcode};
use tempfile::{NamedTempFile, TempPath};

use crate::cgroup::Cgroup;
use crate::cleanup::Cleanup;
use crate::paths::tool;
use crate::process::{run, run_under};
use crate::skip::skip;
use crate::wait::eventually;

const FIFREEZE: Opcode = opcode::read_write::<u32>(b'X', 119);
const FITHAW: Opcode = opcode::read_write::<u32>(b'X', 120);
const EXT4_IOC_SHUTDOWN: Opcode = opcode::read::<u32>(b'X', 125);
const EXT4_GOING_FLAGS_NOLOGFLUSH: u32 = 2;
const BLOCK_BYTES: u64 = 4096;

/// An image, loop-mounted in a mount namespace of its own. The mount and the loop device go with
/// the namespace, when this is dropped or the test dies.
#[derive(Debug)]
pub struct Disk {
    image: PathBuf,
    mount_point: PathBuf,
    bytes: u64,
    tools: PathBuf,
    /// Holds the namespace, and thaws in the end: not even SIGKILL ends a write to a frozen disk.
    namespace: Cleanup,
}

/// A copy of a [`Disk`] at one moment.
#[derive(Debug)]
pub struct Snapshot(TempPath);

impl Disk {
    /// Whether this machine can make one. If not, it [`skip`]s.
    pub fn available() -> Result<bool> {
        let mut unshare = Command::new(tool("disks")?.join("bin/unshare"));
        let may_mount = unshare.args(["--mount", "true"]).stderr(Stdio::null()).status()?.success();
        if may_mount && File::open("/dev/loop-control").is_ok() {
            return Ok(true);
        }
        skip("faults of disks need root and loop devices").map(|()| false)
    }

    /// Makes and mounts `mount_point.ext4`.
    pub(crate) async fn create(mount_point: &Path, mebibytes: u64) -> Result<Self> {
        Self::create_beside(None, mount_point, mebibytes).await
    }

    /// The same, in a namespace that also has all that is mounted in `other`'s just now.
    pub(crate) async fn create_beside(
        other: Option<&Self>,
        mount_point: &Path,
        mebibytes: u64,
    ) -> Result<Self> {
        fs::create_dir(mount_point)?;
        let (mount_point, tools) = (mount_point.canonicalize()?, tool("disks")?.join("bin"));
        let mut shell = Command::new(tools.join("unshare"));
        shell.args(["--mount", "--propagation", "private", "sh"]);
        shell.env("TOOLS", &tools);
        if let Some(other) = other {
            shell = run_under(other.enter(), &shell);
        }
        // Unmounted, the path would name the file system around it.
        let thaw =
            r#""$TOOLS/mountpoint" -q "$0" && "$TOOLS/fsfreeze" --unfreeze "$0" 2>/dev/null"#;
        let namespace = Cleanup::start(shell, thaw, &mount_point)?;
        let image = mount_point.with_extension("ext4");
        let disk = Self { image, mount_point, bytes: mebibytes << 20, tools, namespace };
        disk.format().await?;
        disk.mount().await?;
        Ok(disk)
    }

    /// Its top directory, by a path that holds both inside and outside its namespace.
    pub fn path(&self) -> PathBuf {
        format!("/proc/{}/root{}", self.namespace.pid(), self.mount_point.display()).into()
    }

    /// A wrapper that runs its arguments in the namespace.
    pub(crate) fn enter(&self) -> Command {
        let mut command = Command::new(self.tools.join("nsenter"));
        command.arg(format!("--mount=/proc/{}/ns/mnt", self.namespace.pid()));
        command
    }

    /// Writes back all that is in the page cache.
    pub fn sync(&self) -> Result<()> {
        Ok(syncfs(self.open()?)?)
    }

    /// Takes every free block, as another program might.
    pub fn fill(&self) -> Result<()> {
        self.open()?;
        let filler = File::options().create(true).append(true).open(self.path().join("filler"))?;
        let mut step = self.bytes.next_power_of_two();
        while step >= BLOCK_BYTES {
            match fallocate(&filler, FallocateFlags::empty(), filler.metadata()?.len(), step) {
                Err(Errno::NOSPC) => step /= 2,
                other => other?,
            }
        }
        Ok(())
    }

    /// Gives back what [`Self::fill`] took.
    pub fn free(&self) -> Result<()> {
        fs::remove_file(self.path().join("filler"))?;
        // ext4 hands out freed blocks only after its journal's next commit.
        self.sync()
    }

    /// Makes every write hang, as `fsfreeze` does. A process that writes can't be killed meanwhile.
    pub fn freeze(&self) -> Result<()> {
        self.control::<FIFREEZE>(0).context("freezing")
    }

    /// Lets writes go on.
    pub fn thaw(&self) -> Result<()> {
        self.control::<FITHAW>(0).context("thawing")
    }

    /// Loses what was not synced, and fails all I/O until [`Self::remount`].
    pub fn shut_down(&self) -> Result<()> {
        self.control::<EXT4_IOC_SHUTDOWN>(EXT4_GOING_FLAGS_NOLOGFLUSH).context("shutting down")
    }

    /// Has ext4 find an error, upon which it refuses writes until [`Self::remount`].
    pub fn make_read_only(&self) -> Result<()> {
        let device = fs::read_link(format!("/sys/dev/block/{}", device_of(&self.open()?)?))?;
        let name = device.file_name().context("a device has a name")?;
        let trigger = Path::new("/sys/fs/ext4").join(name).join("trigger_fs_error");
        fs::write(trigger, "a test of Evenkeel").context("making the disk read-only")
    }

    /// Gives the processes in `cgroup` only so many writes a second, until it is remounted.
    pub fn throttle(&self, cgroup: &Cgroup, writes_per_second: u32) -> Result<()> {
        self.limit_writes(cgroup, "iops", writes_per_second.into())
    }

    /// Likewise, in bytes a second. With cgroup v1, that holds only for what is synced.
    pub fn limit_speed(&self, cgroup: &Cgroup, bytes_per_second: u64) -> Result<()> {
        self.limit_writes(cgroup, "bps", bytes_per_second)
    }

    fn limit_writes(&self, cgroup: &Cgroup, unit: &str, limit: u64) -> Result<()> {
        let device = device_of(&self.open()?)?;
        if Cgroup::is_v2() {
            cgroup.set("io.max", format!("{device} w{unit}={limit}"))
        } else {
            cgroup.set(&format!("blkio.throttle.write_{unit}_device"), format!("{device} {limit}"))
        }
    }

    /// Copies it as a volume snapshot does. Its broker may be running.
    pub async fn copy(&self) -> Result<Snapshot> {
        let directory = self.image.parent().context("the image is in a directory")?;
        let snapshot = Snapshot(NamedTempFile::new_in(directory)?.into_temp_path());
        self.freeze()?;
        let copied = copy_sparse(&self.image, &snapshot.0).await;
        self.thaw().and(copied).map(|()| snapshot)
    }

    /// Puts a copy in its place. Its broker must not be running, as for the next two.
    pub async fn restore(&self, snapshot: &Snapshot) -> Result<()> {
        self.unmount().await?;
        fs::remove_file(&self.image)?;
        copy_sparse(&snapshot.0, &self.image).await?;
        self.mount().await
    }

    /// Puts an empty file system in its place.
    pub async fn replace(&self) -> Result<()> {
        self.unmount().await?;
        fs::remove_file(&self.image)?;
        self.format().await?;
        self.mount().await
    }

    /// Mounts it anew, as a reboot does.
    pub async fn remount(&self) -> Result<()> {
        self.unmount().await?;
        self.mount().await
    }

    async fn format(&self) -> Result<()> {
        File::create_new(&self.image)?.set_len(self.bytes)?;
        let mut mkfs = Command::new(self.tools.join("mkfs.ext4"));
        // Laid out as a large disk is, and with no blocks that only root may use.
        mkfs.args(["-q", "-T", "default", "-b", &BLOCK_BYTES.to_string(), "-m", "0"]);
        mkfs.args(["-E", "lazy_journal_init=1"]).arg(&self.image);
        run(mkfs).await.map(drop)
    }

    async fn mount(&self) -> Result<()> {
        let mut mount = self.enter();
        mount.arg(self.tools.join("mount"));
        mount.args(["-t", "ext4", "-o", "loop,errors=remount-ro,noinit_itable"]);
        mount.arg(&self.image).arg(&self.mount_point);
        run(mount).await.map(drop)
    }

    async fn unmount(&self) -> Result<()> {
        // A child that another thread has forked holds this process's open files until it execs.
        eventually("the disk is unmounted", async || {
            let mut umount = self.enter();
            umount.arg(self.tools.join("umount")).arg(&self.mount_point);
            run(umount).await.map(drop)
        })
        .await
    }

    /// Its top directory, once that is known to be on its image.
    fn open(&self) -> Result<File> {
        open_mount_of(&self.image, &self.path())
    }

    fn control<const OPCODE: Opcode>(&self, flags: u32) -> Result<()> {
        let top = self.open()?;
        #[allow(unsafe_code)]
        // SAFETY: each of this file's opcodes reads one `u32` through its pointer, or nothing.
        Ok(unsafe { ioctl(&top, Setter::<OPCODE, u32>::new(flags)) }?)
    }
}

/// The calls above stop whatever file system they are given, the machine's own too.
fn open_mount_of(image: &Path, path: &Path) -> Result<File> {
    let top = File::open(path).with_context(|| format!("opening {}", path.display()))?;
    let backing =
        fs::read_to_string(format!("/sys/dev/block/{}/loop/backing_file", device_of(&top)?));
    ensure!(
        backing.is_ok_and(|backing| Path::new(backing.trim_end_matches('\n')) == image),
        "{} is not a loop mount of {}",
        path.display(),
        image.display()
    );
    Ok(top)
}

/// `MAJOR:MINOR`.
fn device_of(file: &File) -> Result<String> {
    let device = file.metadata()?.dev();
    Ok(format!("{}:{}", major(device), minor(device)))
}

async fn copy_sparse(from: &Path, to: &Path) -> Result<()> {
    let mut cp = Command::new("cp");
    cp.arg("--sparse=always").arg(from).arg(to);
    run(cp).await.map(drop)
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::FileExt;

    use super::*;

    #[tokio::test]
    async fn a_shutdown_loses_only_what_was_not_synced_and_only_the_image_is_opened() -> Result<()>
    {
        if !Disk::available()? {
            return Ok(());
        }
        let root = tempfile::tempdir()?;
        let disk = Disk::create(&root.path().join("disk"), 16).await?;
        let file = disk.path().join("file");
        fs::write(&file, "synced")?;
        disk.sync()?;
        File::options().append(true).open(&file)?.write_all_at(b" and not", 6)?;
        disk.shut_down()?;
        disk.remount().await?;
        assert_eq!(fs::read_to_string(&file)?, "synced");

        assert!(open_mount_of(&root.path().join("another.ext4"), &disk.path()).is_err());
        disk.unmount().await?;
        assert!(disk.open().is_err());
        Ok(())
    }
}
