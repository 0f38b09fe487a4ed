//! Generates the turns for `random_trees.rs`. From a seed, it makes a shell script that leaves files which git may
//! find hard to commit, and says what should become of each.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};

use crate::support::Sandbox;

/// Files of the base commit that a turn may edit, delete or replace, each at most once.
const TRACKED: [&str; 6] = ["README.md", "src/lib.txt", "src/tool.sh", "src/link", "old.secret", "old.auto"];

/// Gives the sandbox the repository and the git configuration that every turn counts on.
pub(super) fn prepare_repository(sandbox: &Sandbox) {
    // ROT13 is its own inverse.
    sandbox.git(&["config", "--global", "filter.rot13.clean", "tr a-zA-Z n-za-mN-ZA-M"]);
    sandbox.git(&["config", "--global", "filter.rot13.smudge", "tr a-zA-Z n-za-mN-ZA-M"]);
    sandbox.git(&["config", "--global", "filter.rot13.required", "true"]);
    sandbox.git(&["config", "--global", "core.excludesFile", "$SANDBOX/home/ignored"]);
    sandbox.write("home/ignored", "*.swp\n");
    sandbox.write("repo/.git/info/exclude", "*.scratch\n");
    sandbox.write("repo/.gitignore", "*.log\n");
    sandbox.write("repo/.gitattributes", "*.secret filter=rot13\n*.auto text=auto\n");
    for file in ["src/lib.txt", "old.secret", "old.auto", "old/only.txt"] {
        sandbox.write(&format!("repo/{file}"), "From the base.\n");
    }
    std::fs::rename(sandbox.script("tool.sh", "true"), sandbox.path("repo/src/tool.sh")).unwrap();
    std::os::unix::fs::symlink("lib.txt", sandbox.path("repo/src/link")).unwrap();
    // A shell cannot make a socket, but it can copy one.
    UnixListener::bind(sandbox.path("socket")).unwrap();
}

/// One thing that a turn does. A new variant must also be listed in `TAME` or `AWKWARD`, or it is never chosen.
#[derive(Clone, Copy, Debug)]
pub(super) enum Action {
    File,
    Folder,
    OddName,
    RelativeLink,
    HardLink,
    ChangeTrackedFile,
    ReplaceTrackedFolder,
    Commit,
    OddFileMode,
    OddFolderMode,
    DanglingLink,
    LoopingLink,
    AbsoluteLink,
    SpecialFile,
    SpecialFileForTrackedFile,
    SpecialRulesFile,
    NestedRepository,
    LinkedWorktree,
    ReservedName,
    EmptyFolder,
    IgnoredFile,
    NewIgnoreRule,
    FilteredFile,
    CrlfFile,
}

impl Action {
    /// The actions whose results git can commit as they are.
    pub(super) const TAME: [Self; 8] = [
        Self::File,
        Self::Folder,
        Self::OddName,
        Self::RelativeLink,
        Self::HardLink,
        Self::ChangeTrackedFile,
        Self::ReplaceTrackedFolder,
        Self::Commit,
    ];
    pub(super) const AWKWARD: [Self; 16] = [
        Self::OddFileMode,
        Self::OddFolderMode,
        Self::DanglingLink,
        Self::LoopingLink,
        Self::AbsoluteLink,
        Self::SpecialFile,
        Self::SpecialFileForTrackedFile,
        Self::SpecialRulesFile,
        Self::NestedRepository,
        Self::LinkedWorktree,
        Self::ReservedName,
        Self::EmptyFolder,
        Self::IgnoredFile,
        Self::NewIgnoreRule,
        Self::FilteredFile,
        Self::CrlfFile,
    ];
}

/// What must become of a regular file when its step succeeds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Fate {
    Delivered,
    /// The work of a linked worktree may arrive at another path.
    DeliveredSomewhere,
    /// Git cannot commit it as it is. It may be left out, but then Remuda must name it.
    DeliveredOrNamed,
    Ignored,
}

#[derive(Debug)]
pub(super) struct WrittenFile {
    pub path: PathBuf,
    /// Its one line, without the line ending.
    pub text: String,
    pub fate: Fate,
}

pub(super) struct Turn {
    pub files: Vec<WrittenFile>,
    /// The paths that could be a reason for the step to fail.
    pub awkward_paths: Vec<PathBuf>,
    random: fastrand::Rng,
    names_used: usize,
    /// The folders in which later actions may put things.
    folders: Vec<PathBuf>,
    /// Paths with a fixed name that an action has used.
    taken: BTreeSet<PathBuf>,
    commands: Vec<Vec<u8>>,
    /// Run at the end, since the turn's own git would block on a FIFO named `.gitignore`.
    special_rules_files: Vec<(PathBuf, &'static str)>,
    /// Applied last of all, since they would stop the turn itself.
    folder_modes: Vec<(PathBuf, &'static str)>,
}

const MAKE_SPECIAL_FILE: [&str; 2] = ["mkfifo {}", "cp -a \"$SOCKET\" {}"];

impl Turn {
    /// The seed's place in `actions` chooses the first one, so that consecutive seeds cover them all.
    pub(super) fn new(seed: u64, actions: &[Action]) -> Self {
        let mut turn = Self {
            files: Vec::new(),
            awkward_paths: Vec::new(),
            random: fastrand::Rng::with_seed(seed),
            names_used: 0,
            folders: vec![PathBuf::new(), "src".into()],
            taken: BTreeSet::new(),
            commands: Vec::new(),
            special_rules_files: Vec::new(),
            folder_modes: Vec::new(),
        };
        turn.act(Action::File);
        turn.act(actions[seed as usize % actions.len()]);
        for _ in 0..turn.random.usize(4..12) {
            let action = turn.pick(actions);
            turn.act(action);
        }
        if turn.random.u8(..3) == 0 {
            turn.act(Action::Commit);
        }
        turn.finish();
        turn
    }

    /// For `sh -e`, with `$SOCKET` naming a socket. Its paths need not be UTF-8.
    pub(super) fn script(&self) -> Vec<u8> {
        self.commands.join(&b'\n')
    }

    fn act(&mut self, action: Action) {
        match action {
            Action::File => {
                let path = self.new_path("", ".txt");
                self.write(&path, Fate::Delivered);
            }
            Action::Folder => _ = self.new_folder(),
            Action::OddName => {
                let start =
                    self.pick(&[&b"two\nlines"[..], b"-", b"--force ", b"\xff\xfe", b"*\"\\", b":(top)"]);
                let mut path = self.new_path(OsStr::from_bytes(start), "");
                if self.random.bool() {
                    self.run("mkdir {}", &[&path]);
                    self.folders.push(path.clone());
                    path.push(self.new_name());
                }
                self.write(&path, Fate::Delivered);
            }
            Action::RelativeLink => {
                let (link, target) = (
                    self.new_path("", ""),
                    self.pick(&self.files.iter().map(|file| file.path.clone()).collect::<Vec<_>>()),
                );
                let up = "../".repeat(link.iter().count() - 1);
                self.run("ln -s {} {}", &[&Path::new(&up).join(target), &link]);
            }
            Action::HardLink => {
                let (first, second) = (self.new_path("", ""), self.new_path("", ""));
                let text = self.write(&first, Fate::Delivered);
                self.run("ln {} {}", &[&first, &second]);
                self.files.push(WrittenFile { path: second, text, fate: Fate::Delivered });
            }
            Action::ChangeTrackedFile => self.change_tracked_file(),
            Action::ReplaceTrackedFolder => {
                let folder = Path::new("old");
                if self.take(folder) {
                    self.run("rm -r {}", &[folder]);
                    if self.random.bool() {
                        self.write(folder, Fate::Delivered);
                    } else {
                        self.run("ln -s src {}", &[folder]);
                    }
                }
            }
            // Like an agent, it commits what it can. A nested repository goes in as a link.
            Action::Commit => {
                self.run("git add --all --ignore-errors || true; git commit -qm Work --allow-empty", &[])
            }
            Action::OddFileMode => {
                let (path, mode) =
                    (self.new_awkward_path(), self.pick(&["000", "0111", "0444", "0600", "4755"]));
                let is_readable = !["000", "0111"].contains(&mode);
                self.write(&path, if is_readable { Fate::Delivered } else { Fate::DeliveredOrNamed });
                self.run(&format!("chmod {mode} {{}}"), &[&path]);
            }
            Action::OddFolderMode => {
                let (folder, mode) =
                    (self.new_folder(), self.pick(&["000", "0111", "0444", "0555", "0600", "6755"]));
                self.awkward_paths.push(folder.clone());
                self.folder_modes.push((folder, mode));
            }
            Action::DanglingLink => {
                let (link, target) =
                    (self.new_awkward_path(), self.pick(&["missing", "../../../../missing", "/missing"]));
                self.run(&format!("ln -s {target} {{}}"), &[&link]);
            }
            Action::LoopingLink => {
                let link = self.new_awkward_path();
                let target = self.pick(&[OsStr::new("."), link.file_name().unwrap()]);
                self.run("ln -s {} {}", &[Path::new(target), &link]);
            }
            Action::AbsoluteLink => {
                let (link, target) = (self.new_awkward_path(), self.pick(&["", "/src", "/README.md"]));
                self.run(&format!("ln -s \"$PWD{target}\" {{}}"), &[&link]);
            }
            Action::SpecialFile => {
                let (path, make) = (self.new_awkward_path(), self.pick(&MAKE_SPECIAL_FILE));
                self.run(make, &[&path]);
            }
            Action::SpecialFileForTrackedFile => {
                let (path, make) = (Path::new(self.pick(&TRACKED)), self.pick(&MAKE_SPECIAL_FILE));
                if self.take(path) {
                    self.awkward_paths.push(path.to_owned());
                    self.run(&format!("rm {{}}; {make}"), &[path, path]);
                }
            }
            Action::SpecialRulesFile => {
                let path = self.any_folder().join(self.pick(&[".gitignore", ".gitattributes"]));
                if self.take(&path) {
                    let make = self.pick(&MAKE_SPECIAL_FILE);
                    self.special_rules_files.push((path, make));
                }
            }
            Action::NestedRepository => self.nest_repository(),
            Action::LinkedWorktree => {
                let worktree = self.new_awkward_path();
                self.run("git worktree add --quiet --detach {}", &[&worktree]);
                let path = worktree.join(self.new_name());
                self.write(&path, Fate::DeliveredSomewhere);
            }
            Action::ReservedName => {
                let mut path = self.any_folder().join(self.pick(&[".GIT", "git~1"]));
                if self.take(&path) {
                    self.awkward_paths.push(path.clone());
                    if self.random.bool() {
                        self.run("mkdir {}", &[&path]);
                        path.push(self.new_name());
                    }
                    self.write(&path, Fate::DeliveredOrNamed);
                }
            }
            Action::EmptyFolder => {
                let folder = self.new_awkward_path();
                let make = self.pick(&["mkdir {}", "mkdir -p {}/inner"]);
                self.run(make, &[&folder]);
            }
            Action::IgnoredFile => {
                let ending = self.pick(&[".log", ".scratch", ".swp"]);
                let mut path = self.new_path("", ending);
                if self.random.bool() {
                    self.run("mkdir {}", &[&path]);
                    path.push(self.new_name());
                }
                self.write(&path, Fate::Ignored);
            }
            Action::NewIgnoreRule => {
                let folder = self.new_folder();
                let rules = folder.join(".gitignore");
                self.take(&rules);
                // Each written file holds a new name, so this one is a rule that ignores that name.
                let name = self.write(&rules, Fate::Delivered);
                self.write(&folder.join(name), Fate::Ignored);
            }
            Action::FilteredFile => {
                let path = self.new_path("", ".secret");
                self.awkward_paths.push(path.clone());
                self.write(&path, Fate::Delivered);
            }
            Action::CrlfFile => {
                let (path, text) = (self.new_path("", ".auto"), self.new_name());
                self.run(&format!("printf '{text}\\r\\n' > {{}}"), &[&path]);
                self.awkward_paths.push(path.clone());
                self.files.push(WrittenFile { path, text, fate: Fate::Delivered });
            }
        }
    }

    fn change_tracked_file(&mut self) {
        let path = Path::new(self.pick(&TRACKED));
        if !self.take(path) {
            return;
        }
        match self.random.u8(..5) {
            0 => self.run("rm {}", &[path]),
            1 => self.run("rm {}; ln -s . {}", &[path, path]),
            2 => {
                self.run("rm {}; mkdir {}", &[path, path]);
                let inner = path.join(self.new_name());
                self.write(&inner, Fate::Delivered);
            }
            edit => {
                self.run("rm {}", &[path]);
                self.write(path, Fate::Delivered);
                if edit == 3 {
                    self.run("chmod +x {}", &[path]);
                }
            }
        }
    }

    fn nest_repository(&mut self) {
        let folder = self.new_folder();
        self.awkward_paths.push(folder.clone());
        self.run("git init --quiet {}", &[&folder]);
        if self.random.u8(..3) > 0 {
            self.run("git -C {} add --all; git -C {} commit -qm Nested", &[&folder, &folder]);
            if self.random.bool() {
                self.act(Action::Commit);
            }
        }
    }

    /// Adds the commands that had to wait, and settles the fates that they change.
    fn finish(&mut self) {
        for (path, make) in std::mem::take(&mut self.special_rules_files) {
            self.run(&format!("rm -f {{}}; {make}"), &[&path, &path]);
            // Without the base's rules, either answer is right for the files that they covered.
            let covered = match path.to_str() {
                Some(".gitignore") => ".log",
                Some(".gitattributes") => ".secret",
                _ => "",
            };
            self.files.retain(|file| covered.is_empty() || !file.path.to_string_lossy().contains(covered));
            self.awkward_paths.push(path);
        }
        // Inner folders were made later, and must be closed first.
        for (folder, mode) in std::mem::take(&mut self.folder_modes).into_iter().rev() {
            self.run(&format!("chmod {mode} {{}}"), &[&folder]);
            let can_be_read = ["0555", "6755"].contains(&mode);
            for file in &mut self.files {
                if !can_be_read && file.path.starts_with(&folder) && file.fate != Fate::Ignored {
                    file.fate = Fate::DeliveredOrNamed;
                }
            }
        }
    }

    fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.random.usize(..choices.len())].clone()
    }

    /// Claims a path with a fixed name. Returns false if an earlier action has claimed it.
    fn take(&mut self, path: &Path) -> bool {
        self.taken.insert(path.to_owned())
    }

    fn any_folder(&mut self) -> PathBuf {
        self.folders[self.random.usize(..self.folders.len())].clone()
    }

    /// No such name is part of another, or is changed by quoting, so the output can be searched for it.
    fn new_name(&mut self) -> String {
        self.names_used += 1;
        format!("made{:03}", self.names_used)
    }

    fn new_path(&mut self, start: impl AsRef<OsStr>, ending: &str) -> PathBuf {
        let mut name = start.as_ref().to_owned();
        name.push(self.new_name() + ending);
        self.any_folder().join(name)
    }

    fn new_awkward_path(&mut self) -> PathBuf {
        let path = self.new_path("", "");
        self.awkward_paths.push(path.clone());
        path
    }

    /// Makes a folder with one file in it.
    fn new_folder(&mut self) -> PathBuf {
        let folder = self.new_path("", "");
        self.run("mkdir {}", &[&folder]);
        let file = folder.join(self.new_name());
        self.write(&file, Fate::Delivered);
        self.folders.push(folder.clone());
        folder
    }

    /// Writes a line that no other file has, and gives it.
    fn write(&mut self, path: &Path, fate: Fate) -> String {
        let text = self.new_name();
        self.run(&format!("echo {text} > {{}}"), &[path]);
        self.files.push(WrittenFile { path: path.to_owned(), text: text.clone(), fate });
        text
    }

    /// Adds a command, with the next path in place of each `{}`. No path has a single quote in it.
    fn run(&mut self, template: &str, paths: &[&Path]) {
        let mut pieces = template.split("{}");
        let mut command = pieces.next().unwrap().as_bytes().to_vec();
        for (path, piece) in paths.iter().zip(pieces) {
            command.extend([b"'./", path.as_os_str().as_bytes(), b"'", piece.as_bytes()].concat());
        }
        self.commands.push(command);
    }
}

/// The part of a path's last name by which any message about it can be recognised, however it is quoted.
pub(super) fn recognisable_name(path: &Path) -> String {
    let name = path.file_name().unwrap().to_string_lossy();
    name[name.find("made").unwrap_or(0)..].to_owned()
}
