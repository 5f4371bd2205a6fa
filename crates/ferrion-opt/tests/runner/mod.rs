//! Runs a folder of file tests. The back ends' tests include this module too.
//!
//! A file is one kernel, with commands in comments. Each command is followed by its output, in lines that
//! begin with `//>`. `FERRION_BLESS=1 cargo test` rewrites those lines.
//!
//! | Command | Output |
//! |---|---|
//! | `//! reject LINE` | the error that the kernel gets with `LINE` in the command's place |
//! | `//! scalars N ...` | none; sets the integer scalars for the commands below |
//! | `//! interpret` | what the kernel prints |
//! | `//! check PASS ...` | the number of loops after the passes |
//! | `//! show PASS ...` | the kernel's body after the passes |
//!
//! The result of each pass must verify, survive the text form, and leave in memory what the original does.
//! Every tuned block size is 4.

use ferrion_ir::testing::Buffers;
use ferrion_ir::{Kernel, Op, interpret, parse, verify};
use std::path::PathBuf;

pub struct Suite {
    pub folder: &'static str,
    /// Applies a pass, spelled `name` or `name=argument`.
    pub pass: fn(name: &str, argument: &str, &Kernel) -> Option<Kernel>,
    /// The output of a command that is not in the table above.
    pub command: fn(name: &str, arguments: &str, &Kernel, scalars: &[u64]) -> Option<String>,
}

pub fn specialised(kernel: &Kernel) -> Kernel {
    kernel.specialise(&|_| Some(4)).unwrap()
}

fn run(kernel: &Kernel, scalars: &[u64]) -> (Buffers, Vec<String>) {
    let (mut buffers, mut printed) = (Buffers::random(kernel, scalars, 1), Vec::new());
    interpret(&specialised(kernel), &buffers.memory(), scalars, &mut printed).unwrap();
    (buffers, printed)
}

impl Suite {
    pub fn files(&self) -> Vec<(PathBuf, String)> {
        let folder = std::fs::read_dir(self.folder).unwrap();
        let mut paths: Vec<_> = folder.map(|entry| entry.unwrap().path()).collect();
        paths.sort();
        paths.into_iter().map(|path| (path.clone(), std::fs::read_to_string(path).unwrap())).collect()
    }

    /// Fails unless each file has its commands' output.
    pub fn check(&self) {
        let mut stale = Vec::new();
        for (path, text) in self.files() {
            println!("{}", path.display());
            let lines = Vec::from_iter(text.lines().filter(|line| !line.trim_start().starts_with("//>")));
            let (mut scalars, mut expected) = (Vec::new(), String::new());
            for (at, line) in lines.iter().enumerate() {
                expected += &format!("{line}\n");
                let indent = &line[..line.len() - line.trim_start().len()];
                let output = self.output(&lines, at, &mut scalars).unwrap_or_default();
                expected.extend(output.lines().map(|line| format!("{indent}//> {line}\n")));
            }
            if std::env::var_os("FERRION_BLESS").is_some() {
                std::fs::write(path, expected).unwrap();
            } else if !expected.lines().eq(text.lines()) {
                stale.push(path);
            }
        }
        assert!(
            stale.is_empty(),
            "the output changed in {stale:#?}; run with FERRION_BLESS=1 and read the diff"
        );
    }

    fn output(&self, lines: &[&str], at: usize, scalars: &mut Vec<u64>) -> Option<String> {
        let command = lines[at].trim_start().strip_prefix("//! ")?;
        let (name, rest) = command.split_once(' ').unwrap_or((command, ""));
        let kernel = parse(&lines.join("\n")).unwrap_or_else(|error| panic!("{error}"));
        Some(match name {
            "reject" => {
                let error =
                    parse(&[&lines[..at], &[rest], &lines[at + 1..]].concat().join("\n")).expect_err(rest);
                assert!(error.location.is_some(), "{error}");
                error.cause.split(", in `").next()?.into()
            }
            "scalars" => {
                *scalars = rest.split_whitespace().map(|n| n.parse::<i64>().unwrap() as u64).collect();
                return None;
            }
            "interpret" => run(&kernel, scalars).1.join("\n"),
            "check" => {
                let kernel = self.transform(&kernel, rest, scalars);
                let is_loop = |&inst: &_| matches!(kernel.insts[inst].op, Op::For { .. });
                format!("loops: {}", kernel.walk(kernel.body).into_iter().filter(is_loop).count())
            }
            "show" => {
                let text = self.transform(&kernel, rest, scalars).to_string();
                text.split_once("\n{\n")?.1.strip_suffix("}\n")?.into()
            }
            _ => (self.command)(name, rest, &kernel, scalars)
                .unwrap_or_else(|| panic!("there is no command `{name}`")),
        })
    }

    fn transform(&self, original: &Kernel, passes: &str, scalars: &[u64]) -> Kernel {
        let mut kernel = original.clone();
        for pass in passes.split_whitespace() {
            let (name, argument) = pass.split_once('=').unwrap_or((pass, ""));
            kernel =
                (self.pass)(name, argument, &kernel).unwrap_or_else(|| panic!("`{pass}` does not apply"));
            verify(&kernel).unwrap_or_else(|error| panic!("after {pass}: {error}\n{kernel}"));
            let text = format!("{kernel:#}");
            assert_eq!(format!("{:#}", parse(&text).unwrap()), text);
            if let Some(difference) = run(&kernel, scalars).0.difference(&run(original, scalars).0, 1e-6) {
                panic!("after {pass}, {difference}\n{kernel}");
            }
        }
        kernel
    }
}
