//! Moves storages: reserve room, copy, and only then point their tensors at the copies.

use std::path::Path;

use itertools::Itertools;
use pyo3::prelude::*;

use super::gate::Aliases;
use super::home::Home;
use super::lodging::{Destination, Lodging};
use super::{Torch, rebind};
use crate::heap::Buffer;
use crate::place::Place;
use crate::transfer::away::{Away, PARKED, SPILLED};
use crate::transfer::disk::Folder;
use crate::transfer::{self, Job, Memory, Pace};

/// A storage that has passed the gate, and where it is going.
pub struct Cargo<'py> {
    aliases: Aliases<'py>,
    memory: Memory,
    pub bytes: usize,
    /// Where `restore` takes it.
    pub origin: Place,
    pub destination: Destination,
}

impl<'py> Cargo<'py> {
    /// It is bound for its origin until `destination` is changed.
    pub fn new(aliases: Aliases<'py>, buffer: Buffer) -> PyResult<Self> {
        let origin = buffer
            .away
            .and_then(|_| Home::of(&aliases.storage))
            .map_or(buffer.place, |home| home.get().origin);
        let device = if buffer.away == Some(SPILLED) { origin.gpu() } else { buffer.place.gpu() };
        Ok(Self {
            // The buffer's own size leaves out what an overlapping buffer has counted.
            bytes: aliases
                .storage
                .call_method0(pyo3::intern!(aliases.storage.py(), "nbytes"))?
                .extract()?,
            memory: Memory { device, address: buffer.address },
            destination: Destination::Allocated(origin),
            aliases,
            origin,
        })
    }

    /// Where its bytes will be.
    pub fn place(&self) -> Place {
        match self.destination {
            Destination::Allocated(place) => place,
            Destination::File => Place::Disk,
            Destination::Mapped(_) => Place::Host,
        }
    }
}

/// All or nothing: after an error or Ctrl-C, every tensor is where it was.
pub fn relocate<'py>(
    torch: &Torch<'py>,
    cargo: &mut [Cargo<'py>],
    folder: Option<&Path>,
    pace: Pace,
) -> PyResult<()> {
    let mut groups = Vec::new();
    for (destination, members) in
        (0..cargo.len()).into_group_map_by(|&index| cargo[index].destination)
    {
        let sizes = members.iter().map(|&index| cargo[index].bytes).collect_vec();
        let folder = || Folder::with_room(folder, sizes.iter().sum::<usize>() as u64);
        let aliases = members.iter().map(|&index| &cargo[index].aliases).collect_vec();
        groups.push((
            Lodging::reserve(torch, destination, &aliases, &sizes, &folder)?,
            members,
            sizes,
        ));
    }

    let jobs = groups.iter().flat_map(|(lodging, members, _)| {
        members.iter().enumerate().map(|(at, &index)| Job {
            from: cargo[index].memory,
            to: lodging.sink(at),
            bytes: cargo[index].bytes,
        })
    });
    #[allow(unsafe_code)]
    // SAFETY: `cargo` and `groups` keep both ends alive, the destinations are new, and the gate
    // has found no other thread that can reach the sources.
    unsafe { transfer::copy(torch.module.py(), &jobs.collect_vec(), pace) }?;

    let mut arrivals = Vec::new();
    for (lodging, members, sizes) in groups {
        arrivals.extend(members.into_iter().zip(lodging.into_storages(torch, &sizes)?));
    }
    let mut mover = rebind::Mover::new(torch)?;
    for (index, room) in arrivals {
        let cargo = &mut cargo[index];
        if cargo.destination != Destination::Allocated(cargo.origin) {
            let state =
                if matches!(cargo.destination, Destination::Mapped(_)) { SPILLED } else { PARKED };
            Home {
                origin: cargo.origin,
                away: Away::new(state, cargo.place(), cargo.bytes as u64),
            }
            .mark(&room.storage)?;
        }
        let memory = room.memory;
        mover.move_to(&mut cargo.aliases, room)?;
        cargo.memory = memory;
    }
    Ok(())
}
