//! The system's C compiler.

use ferrion_codegen::cpu::Compiled;
use ferrion_ir::{Error, ErrorKind, Result};
use std::ffi::{OsStr, OsString};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;
use std::process::{Command, Output, Stdio};
use std::sync::OnceLock;

const CHOSEN: &str = "FERRION_CC";
const USUAL_NAMES: [&str; 3] = ["cc", "gcc", "clang"];
const INSTALL: &str =
    "Install GCC or Clang (on Debian and Ubuntu, `apt install gcc`), or set FERRION_CC to one.";

#[derive(Clone, Debug)]
pub struct Compiler {
    program: OsString,
    identity: String,
}

impl Compiler {
    /// The program that `FERRION_CC` names, or else the first of `cc`, `gcc` and `clang` that runs.
    pub fn find() -> Result<&'static Compiler> {
        static FOUND: OnceLock<Result<Compiler>> = OnceLock::new();
        let search = || match std::env::var_os(CHOSEN).filter(|name| !name.is_empty()) {
            Some(name) => Compiler::named(&name),
            None => (USUAL_NAMES.iter().find_map(|name| Compiler::named(name.as_ref()).ok()))
                .ok_or_else(|| missing("no C compiler was found, and CPU kernels need one".into())),
        };
        FOUND.get_or_init(search).as_ref().map_err(Error::clone)
    }

    /// `program` is a name on the `PATH`, or a path.
    pub fn named(program: &OsStr) -> Result<Compiler> {
        let output = sheltered(Command::new(program).arg("--version"));
        let version = (output.ok().filter(|output| output.status.success()))
            .ok_or_else(|| missing(format!("the C compiler {program:?} does not run")))?;
        let identity = String::from_utf8_lossy(&version.stdout).lines().next().unwrap_or_default().to_owned();
        Ok(Compiler { program: program.to_owned(), identity })
    }

    /// Its name and version. With a plan's source and options, this determines what [`Self::build`] gives.
    pub fn identity(&self) -> &str {
        &self.identity
    }

    /// The bytes of a shared library, for [`super::Function::load`].
    pub fn build(&self, plan: &Compiled) -> Result<Vec<u8>> {
        let folder = tempfile::Builder::new().prefix("ferrion-").tempdir().map_err(no_temporary_file)?;
        let library = folder.path().join("kernel.so");
        let output = self.run(&plan.source, &plan.options, &library)?;
        if output.status.success() {
            return std::fs::read(&library).map_err(no_temporary_file);
        }
        // A compiler that fails on any source is the installation's fault, not the kernel's.
        let probe = self.run("int probe;\n", &plan.options, &library)?;
        Err(if probe.status.success() {
            Error::internal(format!("{} refused the generated C:\n{}", self.identity, complaint(&output)))
        } else {
            missing(format!(
                "{} cannot build a shared library for this CPU:\n{}",
                self.identity,
                complaint(&probe)
            ))
        })
    }

    fn run(&self, source: &str, options: &[String], library: &Path) -> Result<Output> {
        let file = library.with_extension("c");
        std::fs::write(&file, source).map_err(no_temporary_file)?;
        let mut command = Command::new(&self.program);
        command.args(["-shared", "-fPIC", "-pipe", "-w", "-o"]).arg(library).arg(&file).args(options);
        if cfg!(target_os = "linux") {
            // Start-up files and the C library take longer to link than a small kernel takes to compile.
            command.arg("-nostdlib");
        }
        sheltered(&mut command)
            .map_err(|error| missing(format!("the C compiler {:?} does not run: {error}", self.program)))
    }
}

/// Runs `command` in a process group of its own, since a terminal sends Ctrl-C to the whole of ours, and the user
/// may handle that and go on. A signal can still reach it in the moment before it leaves the group.
fn sheltered(command: &mut Command) -> std::io::Result<Output> {
    const ATTEMPTS: usize = 16;
    command.process_group(0).stdin(Stdio::null());
    let mut outputs = (1..ATTEMPTS).map(|_| command.output());
    let ended_by_itself =
        outputs.find(|output| !output.as_ref().is_ok_and(|it| it.status.signal().is_some()));
    ended_by_itself.unwrap_or_else(|| command.output())
}

fn complaint(output: &Output) -> String {
    let text = String::from_utf8_lossy(&output.stderr);
    let lines: Vec<_> = text.lines().take(12).collect();
    if lines.is_empty() { output.status.to_string() } else { lines.join("\n") }
}

fn missing(cause: String) -> Error {
    Error::new(ErrorKind::MissingDependency, cause).remedy(INSTALL)
}

pub(super) fn no_temporary_file(error: std::io::Error) -> Error {
    Error::new(ErrorKind::DeviceError, format!("a temporary file for a CPU kernel cannot be used: {error}"))
        .remedy("Set TMPDIR to a writable folder with free space.")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_missing_compiler_says_what_to_install() {
        let error = Compiler::named("ferrion-has-no-such-compiler".as_ref()).unwrap_err();
        assert_eq!(error.kind, ErrorKind::MissingDependency);
        assert!(error.remedy.contains("Install GCC or Clang"));
    }
}
