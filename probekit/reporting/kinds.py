"""The classes that a stored result may be made of, by the name that the file gives each.

A name is in users' files, so it never changes. A class may move or be renamed freely: mend its
place here. The places are text, and each is imported only when a file holds one of that kind.
"""

# A process is stored as its own file would describe it, whatever its class.
PROCESS = "probekit.processes.process:Process"
BUILD_PROCESS = "probekit.process_files.specs:build_process"

KINDS = {
    "check": "probekit.reporting.checks:Check",
    # Fitted readouts
    "linear_readout": "probekit.linear.estimators:LinearProbe",
    "logistic_readout": "probekit.linear.estimators:LogisticProbe",
    "ridge_readout": "probekit.linear.estimators:RidgeProbe",
    # The probe
    "probe": "probekit.evidence.probe_results.probe_result:ProbeResult",
    "probe_classes": "probekit.evidence.probe_results.classes_result:ClassesResult",
    "probe_targets": "probekit.evidence.probe_results.several_targets:TargetsResult",
    "probe_checkpoints": "probekit.analyses.probe.checkpoints:CheckpointsResult",
    "points": "probekit.evidence.probe_results.geometry:Points",
    "probe_origin": "probekit.evidence.origin:Origin",
    "model_identity": "probekit.evidence.origin:ModelIdentity",
    "held_out": "probekit.evidence.origin:HeldOut",
    "places": "probekit.evidence.origin:Places",
    "rows": "probekit.data.rows:Rows",
    "target": "probekit.evidence.targets:Target",
    "transfer": "probekit.evidence.probe_results.transfer_result:TransferResult",
    "belief_graph": "probekit.processes.enumeration:BeliefGraph",
    # extract
    "extract": "probekit.analyses.extract.result:ExtractionResult",
    "extract_checkpoints": "probekit.analyses.extract.result:ExtractionCheckpointsResult",
    # localise
    "localise": "probekit.analyses.localise.result:LocalisationResult",
    # spectrum
    "spectrum": "probekit.analyses.spectrum.result:Spectrum",
    "site_spectrum": "probekit.analyses.spectrum.measuring:SiteSpectrum",
    # track
    "track": "probekit.analyses.track.result:Tracking",
    # Interventions
    "intervene": "probekit.analyses.intervene.result:InterventionResult",
    "steer": "probekit.analyses.intervene.result:SteeringResult",
    "switch": "probekit.analyses.switch.switch:SwitchResult",
    # Comparisons
    "compare": "probekit.analyses.compare.result:Comparison",
    "compare_several": "probekit.analyses.compare.result:ComparisonMatrix",
    "identifiability": "probekit.similarity.identification:Identifiability",
    "state_cost": "probekit.similarity.state_error:StateCost",
    "filters": "probekit.similarity.counterexamples.filters:FilterComparison",
    "gap_without_cost": "probekit.similarity.counterexamples.filters:GapWithoutCost",
    "kl_not_similarity": "probekit.similarity.counterexamples.permuted_classes:PermutedClasses",
    # Learned HMMs
    "fit_hmm": "probekit.hmm_fitting.learned:HMMFit",
    "known_hmm": "probekit.hmm_fitting.matching:HMMMatch",
    "holdout": "probekit.hmm_fitting.validation:Holdout",
    "corpus": "probekit.data.corpus:Corpus",
    # Training and sweeps
    "train": "probekit.training.history:History",
    "sweep": "probekit.runs.sweeps.result:SweepResult",
}
