//! Torch's part of `release`: takes what the targets are from under the holders that remain.

use itertools::Itertools;
use pyo3::prelude::*;

use super::gate::{Aliases, Gate, Operation};
use super::tombstone::Tombstones;
use crate::frameworks::torch::ownership::for_release::property;
use crate::frameworks::torch::ownership::models;
use crate::frameworks::torch::{OPTIMIZER, STORAGE, TORCH};
use crate::heap::{Kind, Node};
use crate::offload::Exclusive;
use crate::survey::Survey;
use crate::traits::{ReleaseRequest, Releaser, Taken};

struct StorageReleaser;
register!(StorageReleaser as TORCH => Releaser);

impl Releaser for StorageReleaser {
    fn kind(&self) -> Kind {
        STORAGE
    }

    fn take<'a, 'py>(
        &self,
        survey: &'a Survey<'py>,
        request: &ReleaseRequest<'_, 'py>,
    ) -> PyResult<Taken<'a>> {
        let heap = &survey.heap;
        let nodes = request.targets.iter().filter_map(|it| heap.node_of(&it.object)).collect_vec();
        let gate = Gate::new(survey, request.targets, Operation::Release)?;
        Tombstones::self_test(&gate.torch)?;
        let property = property(survey, &gate.torch, &nodes, request.variables)?;
        let shared = property.shared.iter().map(|&(storage, model)| {
            (storage, format!("{} shares it", models::owner(survey, model, request.variables)))
        });
        let mut taken = Taken { refusals: shared.collect(), ..Taken::default() };

        let unnamed = heap.all(STORAGE).filter(|&node| (request.is_held_by_the_call)(node));
        let (mut checked, trial): (Vec<Aliases<'_>>, _) =
            (Vec::new(), Tombstones::new(&gate.torch, request.label)?);
        for storage in property.storages.iter().copied().chain(unnamed).unique() {
            let tensors = heap.parents(storage).iter();
            let keepers = tensors.filter_map(|tensor| property.kept.get(tensor).copied());
            let keepers = keepers.unique().collect_vec();
            taken.keepers.extend(keepers.iter().map(|&keeper| (storage, keeper)));
            // The holders of a model lose it even where the user keeps its values.
            if !keepers.is_empty() && !property.in_models.contains(&storage) {
                continue;
            }
            let is_taken = |tensor: &&Node| !property.kept.contains_key(tensor);
            let refusal = match gate.check(storage)? {
                Ok(aliases)
                    if aliases
                        .tensors
                        .iter()
                        .filter(is_taken)
                        .all(|&it| trial.accepts(heap.object(it))) =>
                {
                    taken.objects.extend(aliases.tensors.iter().filter(is_taken));
                    taken.buffers.extend(keepers.is_empty().then_some(storage));
                    checked.push(aliases);
                    continue;
                }
                Ok(_) => "its class has __slots__, so it cannot be marked as released".into(),
                Err(reason) => reason,
            };
            taken.refusals.extend(keepers.is_empty().then_some((storage, refusal)));
        }
        drop(trial);

        let (tensors, label) = (taken.objects.clone(), request.label.to_owned());
        taken.commit = Some(Box::new(move || {
            let mut tombstones = Tombstones::new(&gate.torch, &label)?;
            tensors.iter().try_for_each(|&tensor| tombstones.prepare(heap.object(tensor)))?;
            let exclusive = Exclusive::enter(heap.py())?;
            if !gate.still_holds(&checked, &exclusive)? {
                return Err(Exclusive::contended("released"));
            }
            tombstones.commit()?;
            drop(exclusive);
            tombstones.finish()?;
            heap.all(OPTIMIZER)
                .try_for_each(|optimizer| tombstones.forget_state(heap.object(optimizer)))
        }));
        Ok(taken)
    }
}
