"""Attacks on an unlearning method, and lower bounds on its ε. An audit can refute a certificate, never confirm one."""

from lightning_unlearn.audit.bounds import many_run_bound, one_run_bound
from lightning_unlearn.audit.exposure import ExposureReport, audit_exposure
from lightning_unlearn.audit.plan import audit
from lightning_unlearn.audit.report import Report
from lightning_unlearn.audit.subject import Claimed

__all__ = ["Claimed", "ExposureReport", "Report", "audit", "audit_exposure", "many_run_bound", "one_run_bound"]
