//! Builds the allocator once for each variant. maturin packs the libraries from `OUT_DIR`.

use std::error::Error;
use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

#[path = "../allocator/src/variant.rs"]
mod variant;

fn main() -> Result<(), Box<dyn Error>> {
    for input in ["../allocator", "../platform", "../Cargo.toml"] {
        println!("cargo::rerun-if-changed={input}");
    }
    let (out, target) = (PathBuf::from(env::var("OUT_DIR")?), env::var("TARGET")?);
    let profile = env::var("PROFILE")?;
    // The outer build holds the lock on its own target folder.
    let target_folder = out.join("target");
    let built = target_folder.join(&target).join(&profile).join("libvramreclaim_allocator.so");
    for variant in variant::Variant::ALL.map(variant::Variant::name) {
        let status = Command::new(env::var("CARGO")?)
            .args(["build", "--manifest-path=../allocator/Cargo.toml", "--no-default-features"])
            .args(["--features", variant, "--target", &target])
            .args((profile == "release").then_some("--release"))
            .arg("--target-dir")
            .arg(&target_folder)
            .env_remove("RUSTC_WORKSPACE_WRAPPER")
            .status()?;
        if !status.success() {
            return Err(format!("the {variant} allocator did not build").into());
        }
        fs::copy(&built, out.join(format!("libvramreclaim_{variant}.so")))?;
    }
    Ok(())
}
